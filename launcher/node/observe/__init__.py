"""Watching what a command reads and writes, without changing what it does. `--prepare` needs that.

A process of launch's own traces the command and all that it starts (`tracer.py`). A seccomp filter has the kernel stop
them only at the few calls that name a path or a peer. Variables are read without any call, so each Python among them
also gets a small hook (`hook/`). The result is a `Uses`.
"""
