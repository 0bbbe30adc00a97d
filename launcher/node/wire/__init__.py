"""The protocol between the controller and its agents, and the event loop that carries it.

The controller is the one process that decides what a job does. An agent serves it on each node. Both import this
folder: `to_agent.py` and `from_agent.py` declare the messages, and `frames.py` and `channel.py` move them.
"""
