"""Starting, watching and ending a node's processes."""
