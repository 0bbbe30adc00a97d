"""The code that runs inside a rank's own interpreter, beside the user's script. It begins in shim.py.

The script can see whatever is imported here, and its folder can shadow any module. So, `--preload` and function jobs
aside, these files begin by importing only what is built in or loaded already. That is why they define TYPE_CHECKING
themselves.
"""
