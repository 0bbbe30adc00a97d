"""Finding a run, looking at it and steering it from another process, on whichever machine its launcher runs.

Commands such as `launch ps`, `logs`, `stop` and `fetch` are built on this, and so is the library's `runs()`.
"""
