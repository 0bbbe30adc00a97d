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

_PYTHON = re.compile(r"(.*/)?python[\d.]*")
_RUNS_A_FILE = re.compile(r"(.*/)?((ba|z|da)?sh|python[\d.]*|perl|ruby|node|Rscript)|source|\.")
_FOR_OUTPUT = re.compile(
    r"(^|[-_.])(o|out(put)?|save|dest|dst|logs?|logging|cache|work|scratch|te?mp)(dir)?([-_.]|$)", re.I
)
_SYSTEM = ("/bin/", "/sbin/", "/usr/bin/", "/usr/sbin/")  # these differ between hosts, and change with every update
_SCRIPT_SIZE = 1 << 20
_DEPTH = 4


class Sources:
    """The files that one command depends on. Building one reads files, and may start the job's Python.

    `programs` and `imported` are code. `named` may be anything, also what the command has yet to write. `is_complete`
    is False if the imports could not be listed.
    """

    def __init__(self, words: list[str], python: str, env: dict[str, str]) -> None:
        self.programs: list[str] = []
        self.imported: list[str] = []
        self.named: dict[str, bool] = {}  # and whether it may be a folder or a pattern that is read
        self.is_complete = True
        self._env = env
        self._starts: list[str] = []  # the arguments of imports.py
        self._read_command(words, Shell(env), _DEPTH)
        if self._starts and python:
            self._ask_python(python)

    def _read_command(self, words: list[str], shell: Shell, depth: int) -> None:
        after_python = False
        for before, word in zip(["", *words], words):
            if after_python and (before == "-m" or re.fullmatch(r"-m[\w.]+", word)):
                self._starts += ["module", word if before == "-m" else word[2:]]
                after_python = False
            elif after_python and before == "-c":
                self._starts += ["code", word]
                after_python = False
            elif _PYTHON.fullmatch(word) or (before, word) in (("uv", "run"), ("", "torchrun")):
                after_python = True
            elif word == "make" and before in ("", ";", "&&"):
                self._read_makefile(words[words.index(word) + 1 :], depth)
            elif re.search(r"[\s;|&<>]", word) and not os.path.lexists(word):
                self._read_command(split(word) if depth > 0 else [], shell, depth - 1)
            else:
                self._name(word, before, shell)
                if program := self._program(word, before, shell):
                    self._add_program(program, depth)
                    after_python = False
                shell.follow(word, before)

    def _name(self, word: str, before: str, shell: Shell) -> None:
        """Add the paths in a word to `named`.

        The words of a script may be anything, so of those only the project's files count.
        """
        key = word.partition("=")[0] if "=" in word else before if before.startswith("-") else ""
        for path in (path for part in paths_in(word) for path in shell.meanings(part)):
            if not shell.script or _is_near(path, shell.script):
                self.named[path] = self.named.get(path) or not (shell.script or _FOR_OUTPUT.search(key))

    def _program(self, word: str, before: str, shell: Shell) -> str:
        """Return the path of the user's program that a word runs, or ""."""
        for path in shell.meanings(word):
            is_run = _RUNS_A_FILE.fullmatch(before) or path.endswith((".py", ".sh"))
            is_run = is_run or ("/" in word and os.access(path, os.X_OK) and not _is_the_systems(path))
            if is_run and os.path.isfile(path) and (not shell.script or _is_near(path, shell.script)):
                return path
        # A program on PATH may follow a wrapper such as env, nice or timeout, so any word may be one.
        found = "" if "/" in word or before.startswith("--") else programs.which(word, self._env)
        return "" if _is_the_systems(found) else found

    def _add_program(self, path: str, depth: int) -> None:
        if path in self.programs:
            return
        self.programs.append(path)
        text = _text(path)
        if path.endswith(".py") or re.match(r"#!.*python", text):
            self._starts += ["script", path]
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
        status, text = programs.capture(python_command(python, "imports", *self._starts), self._env, timeout=120)
        answers = [line for line in text.splitlines() if line.startswith("[[")]
        if status or not answers:
            self.is_complete = False
            return
        entries, self.imported, settings = json.loads(answers[-1])
        self.programs += entries
        self.named.update(dict.fromkeys(settings, True))


def _text(path: str) -> str:
    if os.path.getsize(path) > _SCRIPT_SIZE or not os.access(path, os.R_OK):
        return ""
    with open(path, "rb") as file:
        return os.fsdecode(file.read())


def _is_near(path: str, script: str) -> bool:
    return is_within(path, ".") or is_within(path, os.path.dirname(script) or ".")


def _is_the_systems(program: str) -> bool:
    return os.path.realpath(program).startswith(_SYSTEM)
