"""The store under an `s3://` prefix.

It may import `stores.base`. Its own modules are imported only when needed, since s3fs takes half a second.
"""
