"""The stages of a job, each a generator that yields when it needs news."""
