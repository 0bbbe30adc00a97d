"""What `launch report` shows of a run: as text, and as one page of HTML.

`facts.py` words the figures for both. `page.py` fills in the template, with the charts of `charts.py` and `flames.py`.
"""
