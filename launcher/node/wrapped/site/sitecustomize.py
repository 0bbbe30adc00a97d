"""The module that each Python under `launch wrap` imports as it starts, since this folder is first in PYTHONPATH.

It takes the folder off sys.path, imports the user's own sitecustomize in its place, and installs hook.py. Any Python
may read this file, so it keeps to the syntax of Python 2.7.
"""

import os
import sys

if __name__ == "sitecustomize":
    this = sys.modules.pop(__name__)  # Python 2 would empty a module to which nothing refers
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    hook = None
    if sys.version_info >= (3, 8):  # noqa: UP036
        # The node's code is imported under a private name, as entry.py does it.
        package = type(sys)("_launch_wrap")
        package.__path__ = [os.path.dirname(os.path.dirname(folder))]
        sys.modules[package.__name__] = package
        hook = __import__("_launch_wrap.wrapped.hook", fromlist=["install"])
        hook.restore_search_path()
    try:
        __import__("sitecustomize")  # if the user has none, site.py expects the ImportError, and says nothing
    finally:
        if hook:
            hook.install()
