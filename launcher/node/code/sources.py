"""Reading a command line to guess which programs it runs, which modules those import, and which other paths it names.

An agent does this for the `--prepare` command, whose finished work is stale once any of those files changes, and for
the training script. Shell scripts and makefiles are followed a few levels deep, and nothing of the user's is run.
"""

from __future__ import annotations

import json
import os
import re

from ..processes.command import python_command
from ..system import programs
from ..system.paths import is_within
from .shell import Shell, paths_in, recipes, split

_PYTHON = re.compile(r"(.*/)?python[\d.]*")  # as in python, or /usr/bin/python3.11
# A word after which the next one is a file to run, as in `bash x`, `perl x` or `source x`.
_RUNS_A_FILE = re.compile(r"(.*/)?((ba|z|da)?sh|python[\d.]*|perl|ruby|node|Rscript)|source|\.")
# The name of an option whose value is probably written and not read, as in -o, --output_dir or log.path.
_FOR_OUTPUT = re.compile(
    r"(^|[-_.])(o|out(put)?|save|dest|dst|logs?|logging|cache|work|scratch|te?mp)(dir)?([-_.]|$)", re.I
)
# Programs in these folders are left out, since they differ between hosts and change with every update.
_SYSTEM_FOLDERS = ("/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/")
_MOST_SCRIPT_BYTES = 1 << 20
_MOST_NESTING = 4  # levels of scripts, makefiles and quoted commands within each other


class Sources:
    """The files that one command depends on. Building one reads files, and may start the job's Python.

    `programs` are the files that the command runs, and `imported` the Python files that those import. `named` has
    every word that may be a path, even of a file that the command has yet to write. `is_complete` is False if the
    imports could not be listed.
    """

    def __init__(self, words: list[str], python: str, env: dict[str, str]) -> None:
        self.programs: list[str] = []
        self.imported: list[str] = []
        # The value is True if the path may be a folder or a glob pattern that the command reads.
        self.named: dict[str, bool] = {}
        self.is_complete = True
        self._env = env
        self._python_entries: list[str] = []  # pairs such as "script", PATH: the arguments of imports.py
        self._read_command(words, Shell(env), _MOST_NESTING)
        if self._python_entries and python:
            self._ask_python(python)

    def _read_command(self, words: list[str], shell: Shell, depth: int) -> None:
        """Sort a command's words into programs, Python modules and code, and other paths."""
        after_python = False
        for before, word in zip(["", *words], words):
            if after_python and (before == "-m" or re.fullmatch(r"-m[\w.]+", word)):
                self._python_entries += ["module", word if before == "-m" else word[2:]]
                after_python = False
            elif after_python and before == "-c":
                self._python_entries += ["code", word]
                after_python = False
            elif _PYTHON.fullmatch(word) or (before, word) in (("uv", "run"), ("", "torchrun")):
                after_python = True
            elif word == "make" and before in ("", ";", "&&"):
                self._read_makefile(words[words.index(word) + 1 :], depth)
            elif re.search(r"[\s;|&<>]", word) and not os.path.lexists(word):
                # The word is a command line of its own, as after `bash -c`.
                self._read_command(split(word) if depth > 0 else [], shell, depth - 1)
            else:
                self._add_named_paths(word, before, shell)
                if program := self._program(word, before, shell):
                    self._add_program(program, depth)
                    after_python = False
                shell.follow(word, before)

    def _add_named_paths(self, word: str, before: str, shell: Shell) -> None:
        """Add the paths in a word to `named`.

        A word in a script may be anything, so there it counts only if it lies in the project or near that script.
        """
        option = word.partition("=")[0] if "=" in word else before if before.startswith("-") else ""
        for path in (path for part in paths_in(word) for path in shell.meanings(part)):
            if not shell.script or _is_near(path, shell.script):
                self.named[path] = self.named.get(path) or not (shell.script or _FOR_OUTPUT.search(option))

    def _program(self, word: str, before: str, shell: Shell) -> str:
        """Return the path of the user's program that a word runs, or ""."""
        for path in shell.meanings(word):
            is_run = _RUNS_A_FILE.fullmatch(before) or path.endswith((".py", ".sh"))
            is_run = is_run or ("/" in word and os.access(path, os.X_OK) and not _is_a_system_program(path))
            if is_run and os.path.isfile(path) and (not shell.script or _is_near(path, shell.script)):
                return path
        # A program on PATH may follow a wrapper such as env, nice or timeout, so any word may be one.
        found = "" if "/" in word or before.startswith("--") else programs.which(word, self._env)
        return "" if _is_a_system_program(found) else found

    def _add_program(self, path: str, depth: int) -> None:
        if path in self.programs:
            return
        self.programs.append(path)
        text = _text(path)
        if path.endswith(".py") or re.match(r"#!.*python", text):
            self._python_entries += ["script", path]
        elif depth > 0 and "\0" not in text:
            self._read_lines(text.split("\n"), path, depth)

    def _read_makefile(self, targets: list[str], depth: int) -> None:
        for path in filter(os.path.isfile, ("GNUmakefile", "makefile", "Makefile")):
            if path not in self.programs:
                self.programs.append(path)
                self._read_lines(recipes(_text(path), targets), path, depth)

    def _read_lines(self, lines: list[str], script: str, depth: int) -> None:
        shell = Shell(self._env, script)
        for line in lines:
            self._read_command(split(line), shell, depth - 1)

    def _ask_python(self, python: str) -> None:
        """Have the job's Python run imports.py, and take in the files that it lists."""
        status, text = programs.capture(
            python_command(python, "imports", *self._python_entries), self._env, timeout=120
        )
        answers = [line for line in text.splitlines() if line.startswith("[[")]
        if status or not answers:
            self.is_complete = False
            return
        entries, self.imported, settings = json.loads(answers[-1])
        self.programs += entries
        self.named.update(dict.fromkeys(settings, True))


def _text(path: str) -> str:
    if os.path.getsize(path) > _MOST_SCRIPT_BYTES or not os.access(path, os.R_OK):
        return ""
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def _is_near(path: str, script: str) -> bool:
    """Tell whether a path lies in the working folder, or in the script's folder."""
    return is_within(path, ".") or is_within(path, os.path.dirname(script) or ".")


def _is_a_system_program(program: str) -> bool:
    return os.path.realpath(program).startswith(_SYSTEM_FOLDERS)
