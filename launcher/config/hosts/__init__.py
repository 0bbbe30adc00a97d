"""Hostfiles, and the choice of hosts from them."""
