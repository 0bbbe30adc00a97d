"""Hostfiles, host ranges and the choice of hosts."""
