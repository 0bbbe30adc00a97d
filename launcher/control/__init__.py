"""The job's state machine, which does no I/O, and the loops that drive it."""
