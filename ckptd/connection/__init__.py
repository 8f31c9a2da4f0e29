"""The client's end of a daemon: finding or starting one, calling it, and sharing its memory.

It may import `ipc`, `reading` and below, and never the daemon itself.
"""
