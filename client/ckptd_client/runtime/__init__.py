"""Devices, tensors, signals, the cycle collector, and all use of torch's private APIs.

It imports nothing else of the client.
"""
