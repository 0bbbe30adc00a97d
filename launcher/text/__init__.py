"""Small helpers for text, used all over the launcher: figures, host ranges, terminal escapes, files and secrets."""
