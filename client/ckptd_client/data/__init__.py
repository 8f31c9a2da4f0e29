"""A DataLoader that resumes exactly, and workers that outlive a preemption signal.

It imports nothing else of the client.
"""
