"""The folder that each Python in a watched command has on its path for a moment, while it starts.

Its modules run in the user's interpreter, which may be older than ours, and must not show. So they import only what
Python has loaded by then, and quote their annotations.
"""
