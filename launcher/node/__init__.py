"""All that runs on a node.

The controller ships this folder to each host, so it uses the standard library of Python 3.8 alone and imports
nothing from the rest of `launcher`.
"""
