"""Rows and indexes that match their digests, but that no release has written."""

import msgspec
import pytest

from ckptd import DamageError, UnsupportedError
from ckptd.format import keys
from ckptd.format.meshes import Mesh
from ckptd.format.metadata import Commit, Indexed, Item, Part, Rule, Table, Tensor, seal, unseal
from ckptd.format.shard import digest
from ckptd.format.shared import Index, set_aside
from ckptd.reading.catalog import Catalog
from ckptd.reading.reader import Reading
from ckptd.repository import Repository, removal
from ckptd.tools.copy import RunCopy
from support.memory import MemoryStore, commit, new_launch


def forged(table, value, change_index=id):
    """A snapshot of two ranks that store no tensor's bytes."""
    repository = Repository(MemoryStore())
    template, store = commit(new_launch(repository), 1, step=1), repository.store
    raw, parts, digests = (lambda tree: msgspec.Raw(msgspec.json.encode(tree))), [], []
    for rank in range(2):
        whole = Part(rank, 1, {}, raw(table), {"item": Item("value", raw(value))}, raw(None), [((0, 1, 1),)])
        part, documents = set_aside(whole)
        store.publish(keys.part_key("run", template.id, rank), document := seal(part, group=True))
        parts, digests = [*parts, part], [*digests, digest(document)]
    change_index(index := Index.of(parts, digests, []))
    for document in (*documents.values(), stored_index := seal(index, group=True)):
        store.publish(keys.shared_key("run", template.id, digest(document)), document)
    listed = msgspec.structs.replace(template, parts=Indexed(2, digest(stored_index)))
    store.publish(keys.commit_key("run", template.id), seal(listed, group=True))
    return Catalog(repository, repository.snapshot("run", template.id))


def test_one_document_cannot_pass_for_a_value_of_each_rank():
    assert len(forged(Table({}), "x" * 3000).item("item").versions) == 1
    with pytest.raises(DamageError, match="gives equal values of 'item' as different ones"):
        forged(Table({}), "x" * 3000, lambda index: index.items["item"].same.clear()).item("item")


def test_a_replica_without_a_share_cannot_claim_a_huge_tensor():
    table = Table({"item": Tensor("uint8", (2**50,), row=0)}, [Rule(Mesh((2,)), 1)])
    catalog = forged(table, ["ndarray", "item"])
    with pytest.raises(DamageError, match=r"rank-00000.*cannot hold"):
        Reading(catalog).add_array(catalog.source_in("item", 1))


def with_fields(**fields):
    repository = Repository(MemoryStore())
    key = keys.commit_key("run", id := commit(new_launch(repository), 1, step=1).id)
    body = unseal(repository.store.objects[key], dict, key, group=True)
    repository.store.publish(key, seal(body | fields, group=True))
    return repository, repository.snapshot("run", id)


def test_a_copy_keeps_the_fields_of_a_later_release():
    repository, snapshot = with_fields(novelty={"a": [1]})
    (copied,) = RunCopy(repository, [snapshot], repository, "copy").run()
    stored = repository.store.objects[keys.commit_key("copy", copied.id)]
    assert unseal(stored, dict, "", group=True)["novelty"] == {"a": [1]}
    assert unseal(stored, Commit, "", group=True) == snapshot.commit


def test_what_a_snapshot_needs_is_named_and_it_can_still_be_managed():
    repository, snapshot = with_fields(needs=["novelty"])
    with pytest.raises(UnsupportedError, match="uses novelty, new to this ckptd; upgrade"):
        Catalog(repository, snapshot)
    repository.tag(snapshot, "kept")
    assert [each.tags for each in repository.history("run").snapshots] == [("kept",)]
    removal.remove(repository, "run", snapshot.id)
    assert repository.ids("run") == []
