"""Doing preprocessing once, in a folder that jobs and machines may share."""
