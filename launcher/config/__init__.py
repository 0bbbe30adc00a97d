"""What to run, and where: the user's options, checked into a `Job`, and the hosts, chosen into a `Plan`.

All of this runs in the launcher, and contacts no host.
"""
