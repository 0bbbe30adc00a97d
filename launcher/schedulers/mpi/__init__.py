"""mpirun and mpiexec. `scheduler.py` makes one job of their tasks, which find each other through `all_gather.py`."""
