"""Doing preprocessing once, in a folder that several jobs and machines may share.

`preparer.py` does that in an agent, for `--prepare`. `once_per_machine` uses the same `folder.py` from inside a script.
A marker is the file that says that the work is finished, and a claim a file that says that a job is there. The facts
are what finished work rests on: `recorder.py` learns them, and `freshness.py` checks that they still hold.
"""
