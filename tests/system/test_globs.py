"""What a pattern matches, with and without what lies below."""

import pytest

from ckptd.system.globs import matches


@pytest.mark.parametrize(
    ("pattern", "path", "itself", "below"),
    [
        ("model/head.*", "model/head.bias", True, True),
        ("w[0]", "w[0]", True, True),
        ("mod?l", "model/head.bias", False, True),
        ("w[0]", "w[0]/step", False, True),
        ("model", "model2/head", False, False),
        ("model/head", "model/head.bias", False, False),
        ("Model", "model", False, False),
    ],
)
def test_a_pattern_is_a_name_or_a_glob(pattern, path, itself, below):
    assert (matches(pattern, path, below=False), matches(pattern, path)) == (itself, below)
