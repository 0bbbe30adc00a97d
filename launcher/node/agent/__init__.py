"""The *agent*, the process on each node that carries out the controller's orders, and the *guardian*, its parent.

guardian.py runs first. agent.py takes each message, and leaves the work to the other modules.
"""
