"""The parser for the command lines that start a job: it reads the options in front of the script.

All that follows the script's name is the script's own, and stays untouched. The options come as tables, so one parser
serves launch and the other launchers' command lines (dialects/). --help and shell completion are built from the same
tables. Values stay text here, and config/job.py checks them.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..config.job import FlagValues, Option, flag
from ..errors import LaunchError
from ..text.words import suggest

Table = Mapping[str, Option]
# What to do instead of giving an option twice, by the kind of its value.
_HOW_TO_JOIN = {
    "REGEX": "Join the patterns with |",
    "COMMAND": "Chain them: --prepare \"bash -c 'python first.py && python second.py'\"",
}


class HelpWanted(Exception):
    """The user gave --help or -h in front of the script. `command` names its page, where the first word does not."""

    def __init__(self, command: str | None = None) -> None:
        super().__init__(command)
        self.command = command


class UnknownFlag(LaunchError):
    """A flag that no table has. The message suggests those that may have been meant."""

    def __init__(self, word: str, known: Sequence[str]) -> None:
        spelling = word.replace("_", "-")
        longer = [each for each in known if each.startswith(spelling + "-")]
        self.suggestion = f" Did you mean {longer[0]}?" if len(longer) == 1 else suggest(spelling, known)
        # Also look for flags that end in the word. For a guess such as --timeout or --walltime, list all time-outs.
        ending = "-timeout" if re.fullmatch(r"--(max-|wall)?time(-?out|-limit)?", spelling) else spelling[1:]
        if len(alike := [each for each in known if each.endswith(ending)]) > 1:
            self.suggestion = f" Did you mean {', '.join(alike[:-1])} or {alike[-1]}?"
        hint = self.suggestion or " See launch run --help. A script's own options go after its name."
        super().__init__(f"there is no option {word}.{hint}")
        self.word = word


class ParsedCommandLine(NamedTuple):
    """A parsed command line. `options` holds one dictionary for each table that it was read with."""

    options: list[FlagValues]
    script: str | None
    args: list[str]


def read(words: Sequence[str], *tables: Table, abbreviate: bool = False) -> ParsedCommandLine:
    """Split a command line into its options, its script and the script's arguments.

    Of two tables with the same flag, the earlier one wins. With `abbreviate`, the first table's flags may be cut short,
    as in argparse.
    """
    known: dict[str, tuple[int, str, Option]] = {}  # by spelling: the table's number, the name, the option
    for number, table in enumerate(tables):
        for name, option in table.items():
            for spelling in (flag(name), *option.aliases):
                known.setdefault(spelling.replace("_", "-"), (number, name, option))
    found: list[FlagValues] = [{} for _ in tables]
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        if word in ("--help", "-h"):
            raise HelpWanted
        written, equals, value = word.partition("=")
        # A short flag with its value, as in -t3.
        if not word.startswith("--") and len(written) > 2 and word[:2] in known:
            written, equals, value = word[:2], "=", word[2:]
        spelling = written.replace("_", "-")
        if abbreviate and spelling not in known and len(spelling) > 2:
            longer = {entry[1]: each for each, entry in known.items() if each.startswith(spelling) and entry[0] == 0}
            spelling = longer.popitem()[1] if len(longer) == 1 else spelling
        if spelling not in known:
            raise UnknownFlag(written, list(known))
        number, name, option = known[spelling]
        if not option.metavar:
            if equals:
                raise LaunchError(f"{written} is a switch, and takes no value.")
            found[number][name] = spelling != f"--no-{name}"  # --no-NAME turns the switch NAME off
            continue
        if not equals:
            if not rest or (rest[0].replace("_", "-") in known and not option.takes_flags):
                raise LaunchError(f"{written} needs a value: {written} {option.metavar}.")
            value = rest.pop(0)
        if option.only_once and name in found[number]:
            fix = _HOW_TO_JOIN.get(option.metavar, "Put all hosts in one")
            raise LaunchError(f"{written} is given twice, and the first would be lost. {fix}.")
        if isinstance(earlier := found[number].get(name), list):
            earlier.append(value)
        else:
            found[number][name] = [value] if option.repeats else value
    return ParsedCommandLine(found, rest[0] if rest else None, rest[1:])
