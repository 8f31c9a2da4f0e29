"""What other libraries' objects hold out of a module's sight. One file serves one library, and never imports it.

An adapter has no I/O, format or matching of its own. That of an engine changes what `shown.Shown` shows.
"""
