"""How a scheduler's own lines begin, where they are mixed into a job's output.

`diagnosis/output.py` uses this so that it does not count such a line as work done by the job. It imports nothing,
because most of this folder imports that module in turn.
"""

SCHEDULER_PREFIX = r"^(srun|slurmstepd)\b"
