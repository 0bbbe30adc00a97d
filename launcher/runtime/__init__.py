"""The loops that drive a job, in the process that the user started."""
