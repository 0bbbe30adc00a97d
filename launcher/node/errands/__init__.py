"""Errands: what a short login to a host does for a command such as `launch logs`, `stop` or `fetch`.

No agent is started for them. For a run on the user's own machine, the launcher calls the same functions directly.
"""
