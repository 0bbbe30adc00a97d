"""The `launch` command."""
