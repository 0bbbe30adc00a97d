"""An agent's side of `--sync`, which copies the project's code into a host's working folder.

`listing.py` serves jobs without `--sync`, where the launcher only warns if the hosts' code differs. The launcher's side
of both is `launcher/sync/`.
"""
