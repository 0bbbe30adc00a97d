"""Which hosts the user has named: hostfile.py reads --hosts, and selection.py applies --include and --exclude."""
