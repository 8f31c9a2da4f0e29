"""Writing a snapshot as safetensors, a Hugging Face folder or plain Zarr, for `ckptd.export`.

It may import the other tools and below. What needs torch is handed to it.
"""
