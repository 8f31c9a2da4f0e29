"""The mean of several snapshots' weights: which tensors go together, and their arithmetic."""
