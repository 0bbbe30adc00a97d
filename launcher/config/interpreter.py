"""Choosing the Python that the ranks run on, where --python names none.

If launch is installed in the environment that the user trains in, that is launch's own. If it is installed as a tool,
by uv or pipx, its own environment has nothing to train with, and the ranks get the Python that the user's shell would
run. The library always uses its caller's interpreter.
"""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Mapping, MutableMapping
from typing import NamedTuple

from ..node.checks import shell_python
from ..node.checks.shell_python import is_same_folder
from ..node.system.procs import read_text

_PINNED = "LAUNCH_DEFAULT_PYTHON"  # carries the choice into a batch job
_OWN_BIN = os.path.dirname(sys.executable)
_DISTRIBUTION = "rank_launcher"
_INSTALLERS = frozenset({"pip", "setuptools", "wheel", "uv"})


class Choice(NamedTuple):
    """The ranks' default interpreter."""

    path: str = sys.executable
    follows_the_shell: bool = False  # it was found on PATH, so one that --setup puts there replaces it
    runner_up: str = ""  # another that the user may have meant


def choose(environ: Mapping[str, str]) -> Choice:
    """Return the default interpreter of a job that was started from the command line."""
    if pinned := environ.get(_PINNED):
        how, _, path = pinned.partition(":")
        return Choice(path or sys.executable, follows_the_shell=how == "shell")
    program, active = sys.argv[0], _active_python(environ)
    if os.path.basename(os.path.realpath(program)) != "launch":  # `python -m launcher` names its interpreter
        return Choice(runner_up=active)
    if _is_a_tool():
        return Choice(_of_the_shell(environ, active) or sys.executable, follows_the_shell=True)
    # An environment was activated on top of the one that has launch, such as conda's base or ~/.local. By a path of its
    # own, launch is asked for its own environment, as torchrun would be.
    if active and _is_on_path(os.path.dirname(program), environ):
        # pyenv's shim for launch has put launch's own folder first on PATH: see libexec/pyenv-exec.
        python = _of_the_shell(environ, active, but_not_in=_OWN_BIN if "PYENV_DIR" in environ else "")
        if python == active:
            return Choice(active, follows_the_shell=True, runner_up=sys.executable)
    if _has_an_environment_to_itself() and _is_in_an_environment(python := _of_the_shell(environ, active)):
        return Choice(python, follows_the_shell=True)
    return Choice(runner_up=active)


def pinned(choice: Choice) -> dict[str, str]:
    """Return the variable by which a batch job keeps this choice, whatever its node or the folder has by then."""
    return {_PINNED: f"{'shell' if choice.follows_the_shell else 'fixed'}:{choice.path}"}


def restore_the_shells_path(environ: MutableMapping[str, str]) -> None:
    """Take launch's own environment off the front of PATH, where `uvx` has put it.

    Its `python` would otherwise be that of `--prepare`, of a wrapper script and of a rank's subprocess.
    """
    first, _, rest = environ.get("PATH", "").partition(":")
    if rest and first == _OWN_BIN and environ.get("VIRTUAL_ENV") != sys.prefix and _is_a_tool():
        environ["PATH"] = rest


def _is_a_tool() -> bool:
    """Tell whether `uv tool`, `uvx` or pipx has made launch's environment.

    uv and pipx each leave a file in it, but `uvx` only keeps it in a folder of uv's cache.
    """
    receipts = (os.path.join(sys.prefix, name) for name in ("uv-receipt.toml", "pipx_metadata.json"))
    return any(map(os.path.exists, receipts)) or bool(re.search(r"/archive-v\d+/[\w-]+$", sys.prefix))


def _has_an_environment_to_itself() -> bool:
    """Tell whether launch's virtual environment holds only what launch needs, as that of a hand-made tool does."""
    if sys.prefix == sys.base_prefix:
        return False
    installed: dict[str, str] = {}  # the folder of each distribution's metadata, by its name
    for folder in sys.path[1:]:
        if os.path.basename(folder) in ("site-packages", "dist-packages") and os.access(folder, os.R_OK):
            names = (name for name in os.listdir(folder) if name.endswith((".dist-info", ".egg-info", ".egg-link")))
            installed |= {_normalised(name.partition("-")[0]): os.path.join(folder, name) for name in names}
    if _DISTRIBUTION not in installed or "torch" in installed:
        return False
    needed = [_DISTRIBUTION, *_INSTALLERS]
    while needed:
        if path := installed.pop(needed.pop(), None):
            # The lines of https://packaging.python.org/en/latest/specifications/core-metadata/, less those of extras.
            requirements = re.findall(r"(?m)^Requires-Dist: *(?!.*\bextra *==)([\w.-]+)", read_text(f"{path}/METADATA"))
            needed += map(_normalised, requirements)
    return not installed


def _normalised(name: str) -> str:
    return re.sub(r"[-_.]+", "_", name).lower()


def _active_python(environ: Mapping[str, str]) -> str:
    """Return the interpreter of the active virtual or conda environment, or "" if there is none but launch's own.

    conda's `base` does not count, since conda activates it by itself.
    """
    conda = environ.get("CONDA_PREFIX") if environ.get("CONDA_DEFAULT_ENV") != "base" else None
    folders = [os.path.join(prefix, "bin") for prefix in (environ.get("VIRTUAL_ENV"), conda) if prefix]
    # Of two that are active, the one that was activated last is earlier on PATH.
    on_path = [folder for folder in environ.get("PATH", "").split(":") if folder in folders]
    python = shell_python.find({"PATH": ":".join([*on_path, *folders])}) if folders else ""
    return "" if not python or is_same_folder(os.path.dirname(python), _OWN_BIN) else python


def _of_the_shell(environ: Mapping[str, str], active: str, but_not_in: str = "") -> str:
    """Return the Python that the user's shell would run, or "" if there is none but launch's own.

    An `active` one that is not on PATH at all wins over a system's Python, since a login shell's profile resets PATH.
    """
    python = shell_python.find(environ, but_not_in)
    if active and not _is_in_an_environment(python) and not _is_on_path(os.path.dirname(active), environ):
        return active
    return "" if python and is_same_folder(os.path.dirname(python), _OWN_BIN) else python


def _is_in_an_environment(python: str) -> bool:
    """Tell whether an interpreter is that of a virtual or a conda environment."""
    prefix = os.path.dirname(os.path.dirname(python))
    return bool(python) and any(os.path.exists(f"{prefix}/{name}") for name in ("pyvenv.cfg", "conda-meta"))


def _is_on_path(folder: str, environ: Mapping[str, str]) -> bool:
    return os.path.abspath(folder) in map(os.path.abspath, environ.get("PATH", "").split(":"))
