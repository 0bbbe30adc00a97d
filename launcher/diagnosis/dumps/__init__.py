"""How `launch explain` reads the dumps that torch's flight recorder writes, one for each rank, when NCCL times out.

`reading.py` loads the files, and `dump.py` makes of each the same trace that a live job's rank sends. `ranks.py` finds
their ranks, `selection.py` keeps those of the last job, and `explain.py` takes them to the judge.
"""
