"""The names of the commands that look at or steer an existing run.

app.py defines those commands. Their names are here so that main.py and commands.py know them without importing typer.
"""

VIEW_COMMANDS = (
    "explain", "ps", "stacks", "stop", "top", "logs", "attach", "fetch", "signal", "diff", "report", "profile",
)  # fmt: skip
