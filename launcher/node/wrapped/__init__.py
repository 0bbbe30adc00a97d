"""The code that runs inside the programs of `launch wrap`'s COMMAND, and puts launch in the place of other launchers.

It runs on the project's own Python, which need not have launch installed. site/sitecustomize.py loads hook.py into each
Python, and bash_env.sh keeps that so when a script changes PYTHONPATH. cli/wrap/ has the other side.
"""
