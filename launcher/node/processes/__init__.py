"""How the agent starts, watches and ends the processes on its node. All of this runs in the agent.

child.py is one process, supervisor.py is all of them, and shutdown.py is one stop. The other modules are their parts.
"""
