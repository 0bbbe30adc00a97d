"""All that the user sees: prefixed streams, progress and verdicts."""
