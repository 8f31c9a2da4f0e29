"""Ports for servers that bind them in another process."""

import socket


def free_port(host="127.0.0.1"):
    """Left in TIME_WAIT, so that for a minute Linux gives it to nobody else. The server needs SO_REUSEADDR."""
    with socket.create_server((host, 0)) as listener, socket.create_connection(listener.getsockname()):
        listener.accept()[0].close()
        return listener.getsockname()[1]
