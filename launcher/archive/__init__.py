"""What is kept of each run on the disk: its record from the start, its log, and its report from the end.

The launcher writes these through recorder.py, in the folders of store.py. `views/` reads them for later commands.
"""
