"""A rank's view of its run's holds: which there are, how to read one, and having the last committed."""

import contextlib
from collections.abc import Collection
from typing import NoReturn

from ckptd.connection.attachment import Attachment
from ckptd.errors import CkptdError, DaemonError, DamageError, SaveError, UsageError
from ckptd.format import keys
from ckptd.format.metadata import Commit, parse
from ckptd.format.shard import CHUNK
from ckptd.ipc import daemon_pb2 as pb
from ckptd.repository import Repository
from ckptd.repository.commit import check_not_superseded
from ckptd.repository.snapshot import Snapshot
from ckptd.stores.base import Buffer, Store
from ckptd_client.job.link import Link
from ckptd_client.runtime import signals


def offered(link: Link) -> tuple[dict[str, pb.Offer], dict[str, str]]:
    """By id, the holds that can be restored, and why others cannot. The store rules on whose launches count."""
    repository, run = link.repository, link.run

    def stands(launch: str) -> bool:
        with contextlib.suppress(DamageError, SaveError):
            check_not_superseded(repository, run, launch)
            return True
        return False

    launches = list(filter(stands, repository.holding_launches(run)))
    holds, passed = dict[str, pb.Offer](), dict[str, str]()
    for offer in link.attachment.call("Survey", launches=launches).offers:
        id = snapshot_in(run, offer).id if offer.commit else next(iter(offer.passed), None)
        if id and (keys.launch_of(id) in launches or stands(keys.launch_of(id))):
            passed |= offer.passed
            # One that was committed and has been deleted since is not brought back.
            if offer.commit and (not offer.committed or repository.is_committed(run, id)):
                holds[id] = offer
    return holds, passed


def snapshot_in(run: str, offer: pb.Offer) -> Snapshot:
    return Snapshot(run, parse(offer.commit, Commit, "the daemon's answer"), committed=False)


def commit_last(link: Link, *, clean: bool) -> None:
    """At the client's end, wait for the commit of its newest hold, unless it has made a newer one."""
    if not (save := link.saves.last_hold):
        return
    answer = pb.FlushResponse()

    def answered() -> bool:
        nonlocal answer
        answer = link.attachment.call("Flush", save=save.count, hurried=not clean)
        return bool(answer.done or answer.failure)

    try:
        with signals.held(waiting=True):
            for retry in True, False:  # a daemon that is stopping commits it, and the next has it only from scratch
                if not link.attachment.is_alive() and link.repository.is_committed(link.run, save.id):
                    break
                try:
                    link.connected()
                    link.wait_until(answered, f"the commit of the hold of step {save.step}")
                    break
                except DaemonError:
                    if not retry or link.attachment.is_alive():
                        raise
        failure = answer.failure
    except CkptdError as error:
        failure = str(error)
    if failure:
        link.saves.errors.append(f"the hold of step {save.step} of run {link.run!r} was not committed: {failure}")
    else:
        link.saves.last_hold = None


class HeldRepository(Repository):
    """For the catalog and the reader alone: the objects of one hold, from wherever the daemon finds them."""

    def __init__(self, attachment: Attachment, offer: pb.Offer) -> None:
        super().__init__(_Sources(attachment))
        self._attachment = attachment
        attachment.call("Choose", offer=offer)

    def close(self) -> None:
        with contextlib.suppress(DaemonError):
            self._attachment.call("Choose")

    def where(self, key: str) -> str:
        return f"the held {key.split('/', 2)[-1]}"

    def damage(self, snapshot: Snapshot, key: str, fault: str) -> DamageError:
        return DamageError(f"no node gave a sound copy of {self.where(key)}")


class _Sources(Store):
    readers, read_size, share_size = 8, CHUNK, 2 * CHUNK

    def __init__(self, attachment: Attachment) -> None:
        self._attachment, self.url = attachment, str(attachment.address)

    def read(self, key: str, limit: int) -> bytes | None:
        return bytes(self._attachment.call("Read", key=key).data[:limit]) or None

    def read_into(self, key: str, offset: int, buffer: memoryview) -> int:
        data = self._attachment.call("Read", key=key, offset=offset, length=len(buffer)).data
        buffer[: len(data)] = data
        return len(data)

    def _refuse(self, *_: str | Buffer | Collection[str]) -> NoReturn:
        raise UsageError("a hold can only be read")

    prepare = write = publish = reuse = children = walk = delete = drop_empty = _refuse  # type: ignore[assignment]
