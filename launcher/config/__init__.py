"""What to run, and where. Contacts no host."""
