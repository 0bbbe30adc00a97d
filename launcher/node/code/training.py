"""Finding the code and the settings files of a training job, and what warnings need to know of them.

The agent warns if they are edited while the job runs, or if they read a variable that the user's shell has and the host
lacks. A job that has waited in a scheduler's queue is checked for edits in the same way.
"""

from __future__ import annotations

import contextlib
import os
import re

from ..system.digests import file_digest
from ..system.wording import first_few
from .sources import Sources

_MOST_FILE_BYTES = 1 << 20
_MOST_FILES = 400


def files_of(mode: str, target: str, args: list[str], python: str, env: dict[str, str]) -> list[str]:
    """List the job's own small files of code and settings.

    Listing a script's imports means starting a Python, so that is skipped if it seems to import none of the project.
    """
    named = [word.rpartition("=")[2] for word in args]
    if mode == "script" and not _imports_a_neighbour(target):
        found = [target, *filter(_is_named_as_code, named)]
    elif mode != "function":
        start = {"script": ["python"], "module": ["python", "-m"]}.get(mode, [])
        sources = Sources([*start, target, *args], python, env)
        found = [*sources.programs, *sources.imported, *filter(_is_named_as_code, sources.named)]
    else:
        found = []
    short = (path[len(os.getcwd()) + 1 :] if path.startswith(os.getcwd() + "/") else path for path in found)
    return [path for path in dict.fromkeys(short) if _is_small(path)][:_MOST_FILES]


def is_code(path: str) -> bool:
    return _is_named_as_code(path) and _is_small(path)


def digests(paths: list[str]) -> dict[str, str]:
    found = {}
    for path in paths:
        with contextlib.suppress(OSError):
            found[path] = file_digest(path)
    return found


def edited_since(before: dict[str, str]) -> str:
    """Name, for a message, the files that have changed since `digests` returned `before`."""
    now = digests(list(before))
    edited = [path for path in before if now.get(path) != before[path]]
    return first_few(edited, 4)


def readers_of(names: list[str], paths: list[str]) -> dict[str, str]:
    """Return the first file that looks up each of these variables, by the variable's name."""
    found: dict[str, str] = {}
    for path in paths:
        text = _text(path)
        # As in $NAME or ${NAME}, and in a settings file ${oc.env:NAME} or ${env:NAME}.
        used = set(re.findall(r"\$\{?(?:(?:oc\.)?env:)?(\w+)", text))
        # Leave out what the file sets itself, as in NAME=x, unless the old value is used, as in NAME=$NAME:x.
        used -= set(re.findall(r"(?m)(?:^|;)[ \t]*(?:export )?(\w+)=(?![^\n;]*\$\{?\1\b)", text))
        if re.search(r"environ\b|getenv", text):
            # In Python, any quoted name counts, unless it is assigned to, as in environ["NAME"] = x.
            used.update(re.findall(r"""["'](\w+)["'](?!\]\s*=[^=])""", text))
        for name in used.intersection(names):
            found.setdefault(name, path)
    return found


def missing_variables_warning(names: list[str], paths: list[str], env: dict[str, str]) -> str:
    """Return a warning, if the code reads any of the launcher's `names` that `env` lacks."""
    readers = dict(sorted(readers_of([name for name in names if name not in env], paths).items()))
    if not readers:
        return ""
    reads = ", ".join(f"{path} reads {name}" for name, path in readers.items())
    return f"{reads}, which your shell has and this host lacks. Add {' '.join(f'--env {name}' for name in readers)}"


def _is_named_as_code(path: str) -> bool:
    """Tell whether a file's name is that of code or of settings. Any other file may be the job's output."""
    return bool(re.fullmatch(r".*(\.(py|sh|ya?ml|toml|gin|cfg|ini)|conf[^/]*\.json)", path))


def _is_small(path: str) -> bool:
    return os.path.isfile(path) and os.path.getsize(path) <= _MOST_FILE_BYTES


def _text(path: str) -> str:
    """Return a file's text without its comment lines, or "" if it cannot be read."""
    try:
        with open(path, "rb") as file:
            return re.sub(r"(?m)^[ \t]*#.*", "", os.fsdecode(file.read(_MOST_FILE_BYTES)))
    except OSError:
        return ""


def _imports_a_neighbour(script: str) -> bool:
    """Tell whether a script seems to import a module that lies beside it, in the working folder or in src/."""
    lines = re.findall(r"(?m)^[ \t]*(?:from|import) +([\w, ]+)", _text(script) if os.path.isfile(script) else "")
    names = {name for line in lines for name in re.findall(r"\w+", line)}
    folders = {os.path.dirname(script), "", "src"}
    return any(
        os.path.exists(os.path.join(each, name + end)) for each in folders for name in names for end in ("", ".py")
    )
