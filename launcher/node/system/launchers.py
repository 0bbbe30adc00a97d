"""The other launchers, torchrun, deepspeed and accelerate: their names, and how a Python command line starts one.

Each is known by the module that it runs, however it was spelled. The command line, `launch wrap` and the agent's look
at what ranks start all ask here.
"""

from __future__ import annotations

import os
import re
from typing import NamedTuple, Sequence

TORCHRUN, OLD_TORCHRUN = "torch.distributed.run", "torch.distributed.launch"
DEEPSPEED = "deepspeed.launcher.runner"
ACCELERATE, ACCELERATE_LAUNCH = "accelerate.commands.accelerate_cli", "accelerate.commands.launch"
# By module, the name in messages.
NAMES = {
    TORCHRUN: "torchrun", OLD_TORCHRUN: OLD_TORCHRUN, DEEPSPEED: "deepspeed", ACCELERATE: "accelerate",
    ACCELERATE_LAUNCH: "accelerate",
}  # fmt: skip
# The programs that their packages install, each with its module.
PROGRAMS = {
    "torchrun": TORCHRUN, "deepspeed": DEEPSPEED, "ds": DEEPSPEED, "deepspeed.pt": DEEPSPEED, "accelerate": ACCELERATE,
    "accelerate-launch": ACCELERATE_LAUNCH,
}  # fmt: skip
# The statements of a program as pip, uv or conda writes it. Those with three quotes start Python by way of sh.
_INSTALLERS_STATEMENT = (
    r"|#.*|'''exec' .*|' '''|import (re|sys|re, sys)|from [\w.]+ import main|if __name__ == .__main__.:"
    r"|(el)?if sys\.argv\[0\].*:|sys\.argv\[0\] = .*|(sys\.exit\()?main\(\)\)?"
)


class Call(NamedTuple):
    """One start of a launcher: its module, and the words that follow its name."""

    module: str
    words: Sequence[str]

    @property
    def name(self) -> str:
        return NAMES[self.module]

    @property
    def starts_a_job(self) -> bool:
        """Tell whether it is more than a request for help, or another of accelerate's commands."""
        words = list(self.words)
        if self.module == ACCELERATE and (not words or words.pop(0) != "launch"):
            return False
        return bool(words) and words[0] not in ("-h", "--help", "--version")


def is_python(program: str) -> bool:
    return bool(re.fullmatch(r"(python|pypy)[\d.]*[dmt]?", os.path.basename(program)))


def start_of(path: str) -> str:
    """Return the first few kilobytes of a file, or "" if it cannot be read. A pipe is left unread."""
    if not os.path.isfile(path):
        return ""
    try:
        with open(path, "rb") as file:
            return os.fsdecode(file.read(4096))
    except OSError:
        return ""


def module_named_like(path: str) -> str:
    """Return the module of the launcher whose program has this file's name, or that of the file that it links to."""
    return PROGRAMS.get(os.path.basename(path)) or PROGRAMS.get(os.path.basename(os.path.realpath(path)), "")


def module_in(path: str) -> str:
    """Return the module of the launcher that this Python file is, or "" if it is none, or does more than call one."""
    for module in NAMES:
        if ("/" + os.path.normpath(path)).endswith("/" + module.replace(".", "/") + ".py"):
            return module
    if not (module := module_named_like(path)):
        return ""
    text = start_of(path)
    statements = (each.strip() for each in re.split(r"\n|;(?= *(?:import|from|sys|main))", text))
    is_plain = all(re.fullmatch(_INSTALLERS_STATEMENT, each) for each in statements)
    return module if is_plain and f"from {module} import main" in text else ""


def call_by_python(words: Sequence[str], folder: str = "") -> Call | None:
    """Return the launcher that Python starts with these arguments, if any. `folder` is its working folder."""
    rest = list(words)
    while rest and rest[0].startswith("-") and rest[0] != "-":
        word = rest.pop(0)
        if word == "--":
            break
        # Switches may be joined, as in -um, and the value of the last may follow at once. See "Command line and
        # environment" in Python's manual.
        joined = re.fullmatch(r"-[bBdEiIOPqRsSuvx]*(?:([mWX])(.*))?|--(c)heck-hash-based-pycs", word, re.S)
        if not joined:
            return None  # such as -c or --version
        if joined[1] or joined[3]:
            value = joined[2] or (rest.pop(0) if rest else "")
            if joined[1] == "m":
                return Call(value, rest) if value in NAMES else None
    module = module_in(os.path.join(folder, rest[0])) if rest else ""
    return Call(module, rest[1:]) if module else None
