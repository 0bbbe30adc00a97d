"""The allocation, the batch script, and how Slurm ends a job."""
