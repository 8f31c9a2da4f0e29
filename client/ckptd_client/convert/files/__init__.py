"""Reading what `torch.save`, safetensors and `torch.distributed.checkpoint` write. No code in a file is ever run.

It may import `state` and `runtime`.
"""
