"""Submitting a job to Slurm, and how Slurm ends it."""
