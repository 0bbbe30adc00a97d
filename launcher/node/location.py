"""The paths of this folder and its entry script. They lie in the installed package, or in a node's cache of it."""

import os

NODE_FOLDER = os.path.dirname(__file__)
ENTRY = os.path.join(NODE_FOLDER, "entry.py")
