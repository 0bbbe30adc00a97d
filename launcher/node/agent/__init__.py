"""The process that serves the controller on a node, and its guardian."""
