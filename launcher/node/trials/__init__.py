"""The deep check, which measures under load how well a node's devices and links work.

A *trial* is one such test: matrix products on a device, or an all-reduce. The agent (supervision.py) asks a separate
Python that has torch (runner.py) to run them (workloads.py).
"""
