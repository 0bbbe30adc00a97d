"""The lives that a job can have: which stages it goes through, in which order. `control/machine.py` runs one."""
