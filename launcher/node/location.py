"""Where this code lies: in the installed package, or in a node's cache."""

import os

NODE_FOLDER = os.path.dirname(__file__)
ENTRY = os.path.join(NODE_FOLDER, "entry.py")
