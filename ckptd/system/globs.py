"""What a pattern of `exclude` or `--path` matches."""

from fnmatch import fnmatchcase


def matches(pattern: str, path: str, *, below: bool = True) -> bool:
    """Whether `pattern` is `path` or a glob for it, or with `below`, the same for a container that holds it."""
    if path == pattern or fnmatchcase(path, pattern):
        return True
    return below and (path.startswith(f"{pattern}/") or fnmatchcase(path, f"{pattern}/*"))
