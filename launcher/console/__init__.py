"""What the user sees of a job, in the launcher's terminal: the ranks' output, progress bars and verdicts.

`console.py` is the way in. The other modules are its parts, apart from `layout.py`, which commands use too.
"""
