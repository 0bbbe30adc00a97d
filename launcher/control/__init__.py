"""The state machine that decides what happens next in a job. It does no I/O, and time is an argument.

`machine.py` is the entry, and `runtime/controller.py` drives it. `lives/` has the orders in which a job may go through
its stages, and `stages/` has the stages.
"""
