"""What commands print. Results go to stdout, all else to stderr, and no text from a store can steer a terminal."""

import enum
import json
import sys

from ckptd.errors import printable


class Code(enum.IntEnum):
    FAILURE = 1
    MISUSE = 2
    MISSING = 3
    DAMAGE = 4
    NO_DAEMON = 5
    DIFFERENT = 6
    INTERRUPTED = 130


def say(text: str) -> None:
    print(printable(text))


def complain(text: str) -> None:
    print(f"ckptd: {printable(text)}", file=sys.stderr)


def print_json(result: object) -> None:
    print(json.dumps(result, allow_nan=False), flush=True)
