"""Working out which rank or host made a job fail, and why, and which ranks are behind or slow.

This runs in the launcher, and does no I/O. `live.py` turns what the agents on the nodes report into records, and
`logs/` makes the same records from a saved log. `judge.py` turns those records (`outcome.py`) into a verdict.
"""
