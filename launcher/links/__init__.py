"""The ways to reach the agents of a job. Each is a `Connector`, and yields a channel of frames for every host."""
