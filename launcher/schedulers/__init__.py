"""The schedulers that a job can run under."""
