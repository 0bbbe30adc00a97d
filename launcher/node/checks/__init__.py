"""What a node has to offer a job."""
