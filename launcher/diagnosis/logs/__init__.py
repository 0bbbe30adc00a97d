"""The verdict for a saved log."""
