"""All the code that runs on a node: the agent, which serves the launcher there, and what it puts into each rank.

The launcher ships this folder to each host, so it uses the standard library of Python 3.8 alone and imports nothing
from the rest of `launcher`. Every process of ours on a node begins in entry.py.
"""
