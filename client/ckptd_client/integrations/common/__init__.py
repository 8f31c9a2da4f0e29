"""What the frameworks' integrations share: pointers in place of checkpoint files, and their upkeep.

It imports no framework.
"""
