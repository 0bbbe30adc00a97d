"""How the agent follows the training on its node, from the ranks' samples (rank/watcher.py) and their output.

The controller uses the result to warn of stalls and slow ranks, and for `launch top`.
"""
