"""The store under an `s3://` prefix.

It may import the modules of `stores`. Its own are imported only when needed, since s3fs takes half a second.
"""
