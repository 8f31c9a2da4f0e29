"""The stubs that protos/generate writes."""
