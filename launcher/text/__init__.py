"""How figures, ranges and files are written as text, and read back."""
