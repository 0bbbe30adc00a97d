"""`python entry.py PROGRAM ARGS...` runs one of the programs in this folder.

The folder is imported under a private name, so that a user's own `launcher` module is never shadowed.
"""

import sys

_PROGRAMS = {
    "guardian": "agent.guardian", "shim": "rank.shim", "zygote": "rank.zygote", "imports": "code.imports",
    "trials": "trials.runner",
}  # fmt: skip

if __name__ == "__main__":
    folder = __file__.rpartition("/")[0]
    if sys.path and sys.path[0].rpartition("/")[2] == folder.rpartition("/")[2]:
        del sys.path[0]
    package = type(sys)("_launch_node")
    package.__path__ = [folder]
    sys.modules[package.__name__] = package
    program = __import__("_launch_node." + _PROGRAMS[sys.argv.pop(1)], fromlist=["main"])
    program.main()
