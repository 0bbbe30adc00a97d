"""The environment of `launch wrap`'s COMMAND: putting wrap into it, and taking wrap out again for a job's ranks.

Wrap has a folder while it runs. Each launch below it leaves a file there, named by its pid. `bin` and `lent` hold small
scripts that stand in for programs on PATH, and restore PYTHONPATH before they run the real one. That folder is on
wrap's machine alone. A launch that a scheduler starts on another one leaves its file in the home folder instead.
"""

from __future__ import annotations

import contextlib
import json
import os
import re
import shlex
import shutil
import sys

from ...errors import LaunchError
from ...node.errands.run_files import state_dir
from ...node.system import launchers
from ...node.wrapped import variables
from ...node.wrapped.takeover import MARKS, Settings, view_of_the_files

STOPPING = "stopping"  # a file in the folder, which holds the signal's number once wrap has been asked to stop
_PYTHONS = ("python", "python3", *(f"python3.{minor}" for minor in range(8, 16)))
_STAND_IN = """#!/bin/sh
own=:${{0%/*}}: rest=:$PATH:
while [ "${{rest#*"$own"}}" != "$rest" ]; do rest=${{rest%%"$own"*}}:${{rest#*"$own"}}; done
rest=${{rest#:}}
export PATH="${{rest%:}}" PYTHONPATH={site}"${{PYTHONPATH:+:$PYTHONPATH}}"
exec "${{0##*/}}" "$@"
"""


def for_the_command(folder: str, options: list[str]) -> dict[str, str]:
    """Fill wrap's folder, and return COMMAND's environment. `options` are those for each launch, as words."""
    if ":" in variables.SITE + folder:
        raise LaunchError(
            f"wrap needs {variables.SITE} in PYTHONPATH and {folder} in PATH, and neither can hold a colon."
            " Install launch elsewhere, or set LAUNCH_NODE_DIR."
        )
    # A stand-in for a launcher that is not installed would mislead a script that looks for it. One for Python would
    # mislead `which python`, so those are on PATH only while bash lends them to a command.
    installed = [name for name in launchers.PROGRAMS if shutil.which(name)]
    for place, names in (("bin", installed), ("lent", (*launchers.PROGRAMS, *_PYTHONS))):
        os.mkdir(os.path.join(folder, place))
        for name in names:
            with open(os.open(os.path.join(folder, place, name), os.O_WRONLY | os.O_CREAT, 0o700), "wb") as file:
                file.write(os.fsencode(_STAND_IN.format(site=shlex.quote(variables.SITE))))
    with contextlib.suppress(OSError):
        os.makedirs(_at_home(folder), 0o700)
    marks = {name: os.environ.get(name) for name in MARKS}
    path = [os.path.abspath(each) for each in sys.path]
    settings = Settings(sys.executable, path, options, marks, os.getpid(), view_of_the_files())
    env = {
        **os.environ,
        variables.SETTINGS: json.dumps(settings._asdict()),
        variables.FOLDER: folder,
        "PATH": f"{folder}/bin:{os.environ.get('PATH', os.defpath)}",
        "PYTHONPATH": variables.with_site(os.environ.get("PYTHONPATH", "")),
        "BASH_ENV": re.sub(r'([$`\\"])', r"\\\1", variables.BASH_ENV),  # bash expands it
    }
    if "BASH_ENV" in os.environ:
        env[variables.OWN_BASH_ENV] = os.environ["BASH_ENV"]
    return env


def leave() -> None:
    """In a launch below wrap: tell wrap of this process, and restore the variables, so that no rank is wrapped."""
    env = os.environ
    if folder := env.get(variables.FOLDER):
        with contextlib.suppress(OSError):
            open(os.path.join(folder if os.path.isdir(folder) else _at_home(folder), str(os.getpid())), "w").close()
        if env.get("_", "").startswith(folder):  # bash's note of the program that it has run
            del env["_"]
        if "PATH" in env:
            env["PATH"] = ":".join(entry for entry in env["PATH"].split(":") if os.path.dirname(entry) != folder)
    if path := variables.without_site(env.pop("PYTHONPATH", "")):
        env["PYTHONPATH"] = path
    if env.get("BASH_ENV", "").endswith("/node/wrapped/bash_env.sh"):
        del env["BASH_ENV"]
        if variables.OWN_BASH_ENV in env:
            env["BASH_ENV"] = env[variables.OWN_BASH_ENV]
    for name in [name for name in env if name.startswith(variables.SETTINGS)]:
        del env[name]


def launches_in(folder: str) -> set[int]:
    """Return the pids of the launches that have started below wrap, whether or not they still run."""
    try:
        return {int(name) for name in os.listdir(folder) if name.isdigit()}
    except OSError:
        return set()


def has_seen_a_launch(folder: str) -> bool:
    return bool(launches_in(folder) or launches_in(_at_home(folder)))


def remove(folder: str) -> None:
    for each in (folder, _at_home(folder)):
        shutil.rmtree(each, ignore_errors=True)


def _at_home(folder: str) -> str:
    """Return the counterpart of wrap's folder beside the runs' records, which other machines usually share."""
    return os.path.join(state_dir(), "wrap-" + os.path.basename(folder))
