"""Slurm: the only place on the launching side that reads its variables or runs its programs.

- `scheduler.py` is the entry: Slurm behind the interface of `schedulers/base.py`.
- `environment.py` reads the job's variables. `client.py` asks scontrol, and `job_state.py` reads the answer.
- `srun.py` reaches the nodes, in the steps that `steps.py` plans.
- `ending.py` decides what a signal means and whether the job runs again. `ending_driver.py` does its I/O.
- `request.py` and `batch.py` submit a job, and `follow.py` waits for it.
"""
