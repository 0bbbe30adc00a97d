"""Has any Python that a job starts be served the files that are held back: see frozen.py in the folder above.

Python imports a module of this name as it starts, and the agent puts this folder first on PYTHONPATH while it holds a
file back. The module then makes way for the environment's own of that name, if there is one.
"""

import os
import sys


def _join_and_make_way() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    if sys.version_info >= (3, 8):  # noqa: UP036  (a job may start any Python)
        package = sys.modules.setdefault("_launch_node", type(sys)("_launch_node"))
        package.__path__ = [os.path.dirname(os.path.dirname(folder))]
        __import__("_launch_node.rank.frozen", fromlist=["join_as_a_child"]).join_as_a_child()
    this = sys.modules.pop(__name__)
    try:
        __import__(__name__)
    except ImportError as error:
        sys.modules[__name__] = this
        if error.name != __name__:
            raise


if __name__ == "sitecustomize":
    _join_and_make_way()
