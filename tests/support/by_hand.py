"""A job of one rank that makes the daemon's calls itself, so that a test decides their order."""

import os
import shutil
from pathlib import Path

import msgspec

from ckptd.connection import finder
from ckptd.connection.attachment import Attachment
from ckptd.format import keys
from ckptd.format.shard import HEADER
from ckptd.ipc import daemon_pb2 as pb
from ckptd.repository.commit import Header
from ckptd.repository.parts import Parts
from ckptd.repository.retention import Policy
from ckptd.tools.verify import shards_of
from support.cli import ckptd
from support.jobs import eventually
from support.steps import repository_of

DELETIONS = {
    "shard": lambda folder: next(folder.glob("*/float32/c.0")).unlink(),
    "half a shard": lambda folder: os.truncate(next(folder.glob("*/float32/c.0")), HEADER + 1),
    "folder": shutil.rmtree,
    "rm": lambda folder: ckptd("rm", f"{folder.parent.name}@{folder.name}", "-fy", store=folder.parents[1]),
}
"""What may befall a save in flight, given its folder."""


class ByHand:
    def __init__(self, store, run, keep_last=None, best=None):
        self.store, self.run, self._best = store, run, best
        self._attachment = Attachment(finder.attach_for(store, pb.Attach(run=run), 60), 60)
        policy = msgspec.json.encode(Policy(keep_last=keep_last, best=best))
        self.launch = self._attachment.call("Open", parts=1, timeout=60, policy=policy).launch

    def folder(self, count):
        return Path(self.store, self.run, keys.snapshot_id(self.launch, count))

    def write(self, count, like):
        """Begin a save of what the snapshot `like` holds, and have its shards written. Only `finish` is left."""
        repository, call = repository_of(self.store), self._attachment.call
        part = Parts(repository, like)[0]
        shards, slots = shards_of(part), []
        while len(slots) < len(shards):
            response = call("Reserve", save=count, first=len(slots), sizes=[s.size for s in shards[len(slots) :]])
            if response.failed:
                return
            slots += response.slots
        for shard, slot in zip(shards, slots, strict=True):
            data = repository.store.read(shard.key(like.run, like.id), shard.size)
            self._attachment.map(slot, None).view[: len(data)] = data
        header = Header(lineage=self.launch, world_size=1, best=self._best, metrics=like.commit.metrics)
        contents = pb.Contents(
            part=msgspec.json.encode(part),
            shards=[pb.Shard(dtype=shard.dtype, index=shard.number) for shard in shards],
            header=msgspec.json.encode(header),
        )
        call("Stage", save=count, contents=contents, filled=range(len(shards)))
        name, total = self.folder(count).name, sum(shard.size for shard in shards)

        def written():
            saves = self._attachment._channel.call("Status").saves
            return all(save.durable_bytes == total for save in saves if save.id == name)

        eventually(written)

    def move(self, count):
        """Show that the save is still under way."""
        self._attachment.call("Stage", save=count)

    def finish(self, count):
        self._attachment.call("Stage", save=count, closing=pb.Closing())

    def failure(self, count):
        """Why a save failed, or "" if it was committed, once the daemon has tidied up after it."""

        def outcomes():
            response = self._attachment.call("Poll")
            return [] if response.tidying else [each.failure for each in response.outcomes if each.save == count]

        eventually(outcomes)
        return next(each.failure for each in self._attachment.call("Poll").outcomes if each.save == count)

    def close(self):
        self._attachment.close()
