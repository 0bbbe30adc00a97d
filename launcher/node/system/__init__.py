"""What Linux and the node's disk can tell and do."""
