"""Writing a snapshot as safetensors, plain Zarr or a `.pt` file, for `ckptd.export`.

It may import the other tools and below. What needs torch is handed to it.
"""
