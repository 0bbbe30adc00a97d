"""The launcher's side of frozen code: a job runs the code and settings that it had when its command was typed.

`taking.py` reads them, from the folders that `roots.py` finds. `submitting.py` stores them for a queued job, and
`earlier.py` finds them again. `freezer.py` serves the agents, whose side is `node/freeze/`, and `relay.py` keeps
account of what the job writes.
"""
