"""Runs a script that is held back, for a `python SCRIPT` that the job has started: see frozen.py in the folder above.

The script's name is the first argument. It is read through Python's `open`, which serves the frozen version.
"""

import os
import sys


def _run() -> None:
    del sys.argv[0]
    path = os.path.abspath(sys.argv[0])
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = os.path.dirname(os.path.realpath(path))
    with open(path, "rb") as file:
        code = compile(file.read(), path, "exec", dont_inherit=True)
    main = sys.modules["__main__"] = type(sys)("__main__")
    vars(main).update(__file__=path, __cached__=None, __builtins__=sys.modules["builtins"])
    exec(code, vars(main))


if __name__ == "__main__":
    _kept_alive = sys.modules[__name__]
    _run()
