"""Guessing, without running a command, which files it runs and which paths and variables it reads.

`--prepare` uses that to tell when finished work is stale, and training to warn of edited code and missing variables.
"""
