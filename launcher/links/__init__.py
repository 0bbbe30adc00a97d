"""The ways in which the launcher reaches a job's agents, which are launch's processes on the hosts.

Each way is a `Connector`, and yields a *link* to every host: a channel of frames. `direct.py` logs in to the hosts.
`rendezvous.py` waits for nodes that someone else has started, and `dialled.py` for the agents of a detached job.
"""
