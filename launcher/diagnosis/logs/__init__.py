"""Reading the saved log of a job, from any launcher, for `launch explain`.

`explain.py` leads the steps. `scanner.py` finds the errors and notices, `sections.py` groups them by run,
`selection.py` keeps those that ended the last run, and `records.py` turns them into the records that the judge reads.
"""
