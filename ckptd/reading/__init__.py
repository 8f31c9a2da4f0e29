"""The one read path: the catalog says where a tensor's bytes are, and the reader fetches and verifies them.

It may import `repository` and below.
"""
