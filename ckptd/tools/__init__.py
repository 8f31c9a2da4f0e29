"""What is done to a stored snapshot with no job: verify, diff, copy, export, and the Zarr view.

It may import `reading` and below.
"""
