"""How `launch explain` reads the dumps that torch's flight recorder writes, one for each rank, when NCCL times out.

`reading.py` loads the files, `selection.py` keeps those of the last job, and `dump.py` makes of each the same trace
that a live job's rank sends. `explain.py` takes those to the judge.
"""
