"""Errors cross to another process by name."""

from ckptd import errors


def test_every_error_comes_back_as_its_own_type():
    kinds = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, errors.CkptdError)]
    assert [type(errors.rebuild(kind.__name__, "why")) for kind in kinds] == kinds
    assert isinstance(errors.rebuild("DisagreementError", "why"), errors.MismatchError)
