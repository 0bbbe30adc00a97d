"""Small helpers over Linux: /proc, signals, cgroups, sockets, NFS and the local disk.

They decide nothing about a job. Most serve the agent on a node, and the launcher uses a few as well.
"""
