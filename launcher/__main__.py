"""`python -m launcher`, which is the same as the `launch` program."""

from .cli.main import main

main()
