"""Guessing which paths the words of a shell script or a makefile stand for, without running either.

`sources.py` uses this to find the files that a command depends on. It knows only variables, `cd` and make's plain
rules, so the guess may miss some.
"""

from __future__ import annotations

import os
import re
import shlex
from typing import Iterator

_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?[-=]([^}]*))?\}")
_UNKNOWN = "$_"


class Shell:
    """The variables and the folders that a script's words have set so far.

    `script` is the file that they are in, if any.
    """

    def __init__(self, env: dict[str, str], script: str = "") -> None:
        self.script = script
        self._variables = {name: value for name, value in env.items() if name != "_"}
        self._folders = {"": None, os.path.dirname(script): None}

    def follow(self, word: str, before: str) -> None:
        """Take note of a word that sets a variable or changes the folder. `before` is the word before it."""
        if assigned := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", word):
            self._variables[assigned[1]] = self._expanded(assigned[2])
        elif before in ("cd", "pushd"):
            self._folders.update(dict.fromkeys(filter(os.path.isdir, self.meanings(word))))

    def meanings(self, word: str) -> list[str]:
        """Return the paths that a word may stand for.

        A folder that only running would tell is taken for the script's, or the working one.
        """
        path = re.sub(r"^.*\$[^/]*/", "", self._expanded(word))
        return [os.path.normpath(os.path.join(folder, path)) for folder in self._folders if path]

    def _expanded(self, word: str) -> str:
        filled = _VARIABLE.sub(lambda found: self._variables.get(found[1] or found[2]) or found[3] or found[0], word)
        return os.path.expanduser(filled)


def split(line: str) -> list[str]:
    """Split a line of shell into words.

    A `$(command)` is replaced by an unknown variable, and its own words follow those of the line.
    """
    inner: list[str] = []
    while (found := re.search(r"\$\(([^()]*)\)|`([^`]*)`", line)) and len(inner) < 100:
        inner.append(found[1] or found[2] or "")
        line = line[: found.start()] + _UNKNOWN + line[found.end() :]
    text = " ; ".join([line, *inner])
    reader = shlex.shlex(text, posix=True, punctuation_chars=True)
    reader.whitespace_split = True
    try:
        return list(reader)
    except ValueError:  # an open quote
        return text.split()


def paths_in(word: str) -> Iterator[str]:
    """Yield an argument's possible paths, as in cfg.yaml, --config=cfg.yaml, -ccfg.yaml, @args.txt and a.txt,b.txt."""
    if not word.startswith("-"):
        yield word
    if "=" in word or not word.startswith("--"):
        value = word.partition("=")[2] if "=" in word else word[2:] if word.startswith("-") else word
        parts = re.split(r"""[,@\[\]"']|file://""", value)
        yield from (part for part in (value, *parts) if part.strip("/") and part != word)


def recipes(makefile: str, targets: list[str]) -> list[str]:
    """Return the lines that make would run for these, after its variables and the files that they need."""
    makefile = re.sub(r"\$\((\w+)\)", r"${\1}", makefile.replace("\\\n", " "))
    lines = ["=".join(pair) for pair in re.findall(r"(?m)^(\w+) *[:?]?= *(\S+)", makefile)]
    found = re.findall(r"(?m)^([^\s:=#.][^\n:=#]*):(?!=)(.*)((?:\n\t.*)*)", makefile)
    rules = {name: (needs, recipe) for names, needs, recipe in found for name in names.split()}
    wanted: list[str] = [name for name in targets if name in rules] or list(rules)[:1]
    for name in wanted:
        needs, recipe = rules[name]
        wanted += [each for each in dict.fromkeys(needs.split()) if each in rules and each not in wanted]
        lines += [needs, *(line.lstrip("\t@-") for line in recipe.split("\n"))]
    return lines
