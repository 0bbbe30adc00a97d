"""What happens next: the job's state machine. No I/O, and time is an argument."""
