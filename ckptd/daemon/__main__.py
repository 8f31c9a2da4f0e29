"""The daemon that a client starts: `python -m ckptd.daemon STORE SOCKET`.

Standard output is a pipe to that client. It is closed once the daemon is ready, or gets the error that stopped it.
"""

import contextlib
import gc
import json
import logging
import logging.handlers
import os
import sys


def main(store: str, socket_path: str) -> None:
    # The client reaps this process at once, so the daemon is no child of the trainer's.
    if os.fork():
        os._exit(0)
    gc.disable()  # the imports leave no garbage, and the client is waiting

    from ckptd.daemon.claim import remove_leftovers
    from ckptd.daemon.holds.keeper import Options
    from ckptd.daemon.memory.budget import choose_budget
    from ckptd.daemon.server import Settings, serve
    from ckptd.errors import CkptdError
    from ckptd.ipc.addresses import Address
    from ckptd.system.units import parse_duration

    def answer(error: list[str] | None) -> None:
        with contextlib.suppress(BrokenPipeError):  # that client has died, and other ranks may still want a daemon
            os.write(1, json.dumps(error).encode())
        os.dup2(2, 1)
        gc.freeze()
        gc.enable()

    handler = logging.handlers.RotatingFileHandler(socket_path + ".log", maxBytes=4 << 20, backupCount=1)
    logging.basicConfig(handlers=[handler])
    try:
        budget = choose_budget(os.environ.get("CKPTD_BUDGET"))
        drain = parse_duration(setting) if (setting := os.environ.get("CKPTD_DRAIN")) else None
        remove_leftovers()
        holds = Options.of(*(os.environ.get(f"CKPTD_{name}") for name in ("SCRATCH", "INTERFACE", "PORT")))
        settings = Settings(store, Address(socket_path), budget, drain, private=True, holds=holds)
        finished = serve(settings, lambda: answer(None))
    except CkptdError as error:
        answer([type(error).__name__, str(error)])
        finished = False
    os._exit(0 if finished else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
