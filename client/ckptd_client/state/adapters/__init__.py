"""What other libraries' objects hold out of a module's sight. One file serves one library.

It may import `runtime`, and never the library itself.
"""
