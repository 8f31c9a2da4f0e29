"""What both ends of a connection share: addresses, slots, and the messages that `protos/generate` writes.

It may import `repository` and below. Nothing that only reads a snapshot imports it, since it needs gRPC and Linux.
"""
