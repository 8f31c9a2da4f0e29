"""What follows a commit."""

from ckptd.daemon.tidying import Tidier
from ckptd.repository import Repository, removal
from ckptd.repository.leasing import Holder
from ckptd.repository.retention import Policy
from support.memory import MemoryStore, commit, new_launch


def test_the_policy_is_left_for_a_follower_once_and_then_applied_again():
    ledger, policy = new_launch(repository := Repository(MemoryStore())), Policy(keep_last=1)
    ids = [commit(ledger, step, step).id for step in (1, 2, 3)]
    tidier = Tidier(repository, "run", ledger.launch)
    with Holder(ledger.store, "run") as holder:
        holder.cover("at", ids[:1])
        assert not tidier.prune(Policy(), "line") and repository.ids("run") == ids
        assert [tidier.prune(policy, "line") for _ in range(2)] == [True, False]
        assert repository.ids("run") == [ids[0], ids[2]]
    assert removal.deferred_policy(repository, "run") == (policy, "line")
    assert not tidier.prune(policy, "line") and repository.ids("run") == ids[2:]
