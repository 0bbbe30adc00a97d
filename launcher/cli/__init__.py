"""The `launch` program: it reads what the user typed, and prints the answers of its commands.

main.py is the entry point. commands.py has the commands that start a job, and app.py those that look at or steer one.
"""
