"""The store at any other URL that fsspec knows.

It may import the modules of `stores`. Its own are imported only when needed, since fsspec is slow to import.
"""
