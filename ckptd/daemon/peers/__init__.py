"""The service through which a job's daemons keep named byte strings for each other, over mutual TLS.

It knows nothing of what they hold. Imports point downward: server and peer; trust; wire, identity and network.
"""
