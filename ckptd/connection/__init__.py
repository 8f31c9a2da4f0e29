"""The client's side of the daemon: finding or starting one, calling it, and sharing its memory."""
