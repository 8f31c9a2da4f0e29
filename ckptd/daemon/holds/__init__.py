"""Holds: snapshots that stay with the daemons, each part on its own node and on a partner.

`room` has their shards and `holding` what one launch keeps here. `sealing` makes a hold whole, `ending` commits the
last one, `finding` reads one for a restore, `ahead` begins that early, and `shelf` answers other nodes. `keeper` is the
way in.
"""
