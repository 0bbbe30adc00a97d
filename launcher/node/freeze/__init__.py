"""A node's side of frozen code: which files are code and settings, which have changed, and which are held back.

`selection.py` picks the files, and the launcher uses it too. `holder.py` decides before each attempt, with
`baseline.py` and `writes.py`. The serving is done inside the ranks, from `node/rank/frozen.py` on.
"""
