"""The names of commands, for those who need them without importing any."""

VIEW_COMMANDS = ("explain", "ps", "stacks", "stop", "top", "logs", "attach", "fetch", "signal")
