"""Every key, document and byte layout, as docs/format.md specifies them.

It does no I/O, and may import `system`.
"""
