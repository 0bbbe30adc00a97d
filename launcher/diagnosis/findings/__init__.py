"""The rules that make *findings*: verdicts on a job that goes on, such as that its replicas differ or a rank is slow.

Each module turns one sort of observation into a `Finding`, and does no I/O. The kinds are rows of `diagnosis/kinds.py`,
and `control/findings.py` says each finding once and keeps it for the report.
"""
