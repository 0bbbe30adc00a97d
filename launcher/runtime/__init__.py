"""What drives a job in the process that the user started, and does its I/O.

`opening.py` makes a `Session` for a job. The session runs a `Controller`, which carries out the decisions of
`control/`, or a `Follower` on a node that joins the job of another. `detach/` hands a job to its first host.
"""
