"""Guessing which paths the words of a shell script or a makefile stand for, without running either.

`sources.py` uses this to find the files that a command depends on. It knows only variables, `cd` and make's plain
rules, so the guess may miss some.
"""

from __future__ import annotations

import os
import re
import shlex
from typing import Iterator

# Matches $NAME (group 1), and ${NAME} or ${NAME:-default} (the name in group 2, the default in group 3).
_VARIABLE = re.compile(r"\$(\w+)|\$\{(\w+)(?::?[-=]([^}]*))?\}")
_UNKNOWN = "$_"  # replaces a `$(command)`. `Shell` never has a value for this variable


class Shell:
    """What is known of a shell's state, part of the way through a script: its variables and its current folder.

    The caller passes each word to `follow`, in order, and asks `meanings` which paths a word may stand for. `script` is
    the file that the words come from, or "" for a command line.
    """

    def __init__(self, env: dict[str, str], script: str = "") -> None:
        self.script = script
        self._variables = {name: value for name, value in env.items() if name != "_"}
        # An ordered set of the folders from which a relative path may count: the working folder, the script's own, and
        # the target of each `cd` so far.
        self._possible_folders = {"": None, os.path.dirname(script): None}

    def follow(self, word: str, previous_word: str) -> None:
        """Take note of a word that sets a variable or changes the folder. `previous_word` may be the `cd`."""
        if assigned := re.fullmatch(r"([A-Za-z_]\w*)=(.*)", word):
            self._variables[assigned[1]] = self._expanded(assigned[2])
        elif previous_word in ("cd", "pushd"):
            self._possible_folders.update(dict.fromkeys(filter(os.path.isdir, self.meanings(word))))

    def meanings(self, word: str) -> list[str]:
        """Return the paths that a word may stand for, one for each folder that the script may be in.

        If a folder in the word depends on an unknown variable, the word is cut off up to there: `$ROOT/src/a.py`
        becomes `src/a.py`. That assumes that the variable names the script's folder, or another of the possible ones.
        """
        path = re.sub(r"^.*\$[^/]*/", "", self._expanded(word))
        return [os.path.normpath(os.path.join(folder, path)) for folder in self._possible_folders if path]

    def _expanded(self, word: str) -> str:
        """Fill in `~` and the variables that have a known value or a default. Other variables stay as written."""
        filled = _VARIABLE.sub(lambda found: self._variables.get(found[1] or found[2]) or found[3] or found[0], word)
        return os.path.expanduser(filled)


def split(line: str) -> list[str]:
    """Split a line of shell into words.

    The output of a `$(command)` is not known, so `_UNKNOWN` takes its place. The command's own words are added at the
    end, after a ";", since they may name files too.
    """
    substituted_commands: list[str] = []
    # Take out each $(command) or `command`, the innermost first, and at most 100 of them.
    while (found := re.search(r"\$\(([^()]*)\)|`([^`]*)`", line)) and len(substituted_commands) < 100:
        substituted_commands.append(found[1] or found[2] or "")
        line = line[: found.start()] + _UNKNOWN + line[found.end() :]
    text = " ; ".join([line, *substituted_commands])
    reader = shlex.shlex(text, posix=True, punctuation_chars=True)
    reader.whitespace_split = True
    try:
        return list(reader)
    except ValueError:  # a quote is not closed on this line
        return text.split()


def paths_in(word: str) -> Iterator[str]:
    """Yield an argument's possible paths, as in cfg.yaml, --config=cfg.yaml, -ccfg.yaml, @args.txt and a.txt,b.txt."""
    if not word.startswith("-"):
        yield word
    if "=" in word or not word.startswith("--"):
        # The value is what follows the "=", or a short option's letter, or else the whole word.
        value = word.partition("=")[2] if "=" in word else word[2:] if word.startswith("-") else word
        # The value may be a list, as in ["a.txt","b.txt"], or have a prefix, as in @args.txt and file://a.txt.
        parts = re.split(r"""[,@\[\]"']|file://""", value)
        yield from (part for part in (value, *parts) if part.strip("/") and part != word)


def recipes(makefile: str, targets: list[str]) -> list[str]:
    """Return the parts of a makefile that matter for `make TARGETS`, as lines of shell.

    The variables come first, as NAME=VALUE. For each rule that would run, there follow a line with its prerequisites
    and the lines of its recipe. If no target is known, the first rule is taken, as by a plain `make`.
    """
    # Join continued lines, and write $(NAME) as ${NAME}, which the shell would not take for a command.
    makefile = re.sub(r"\$\((\w+)\)", r"${\1}", makefile.replace("\\\n", " "))
    # A variable: `NAME = value`, also with := or ?=. Only the first word of the value is kept.
    lines = ["=".join(pair) for pair in re.findall(r"(?m)^(\w+) *[:?]?= *(\S+)", makefile)]
    # A rule: `targets: prerequisites`, and then the recipe, whose lines begin with a tab.
    found = re.findall(r"(?m)^([^\s:=#.][^\n:=#]*):(?!=)(.*)((?:\n\t.*)*)", makefile)
    rules = {name: (prerequisites, recipe) for names, prerequisites, recipe in found for name in names.split()}
    wanted: list[str] = [name for name in targets if name in rules] or list(rules)[:1]
    for name in wanted:  # the list grows, by the prerequisites that have rules of their own
        prerequisites, recipe = rules[name]
        wanted += [each for each in dict.fromkeys(prerequisites.split()) if each in rules and each not in wanted]
        lines += [prerequisites, *(line.lstrip("\t@-") for line in recipe.split("\n"))]
    return lines
