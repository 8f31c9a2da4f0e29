"""What reaches a terminal or a pipe."""

import re

from support.cli import ckptd, on_terminal
from support.samples import samples


def test_a_terminal_gets_colour_and_progress_but_nothing_from_a_snapshot():
    text = on_terminal("show", "odd", "--store", samples())
    assert "\x1b[1m" in text and "more (--all)" in text
    assert r"\x1b]0;title\x07\x1b[2J[bold red]\n\u202e\x9b" in text
    assert re.sub(r"\x1b\[[0-9]+m|\r\n", "", text).isprintable()
    assert "\x1b" not in on_terminal("ls", "train", "--store", samples(), NO_COLOR="1")
    assert "verifying" in on_terminal("verify", "train", "--store", samples())
    for words in (["ls", "odd"], ["show", "odd", "--all"], ["diff", "odd@1", "@2"]):
        piped = ckptd(*words, store=samples())
        assert piped.out.replace("\n", "").isprintable() and not piped.err
        assert ckptd(*words, "--json", store=samples()).out.isascii()
