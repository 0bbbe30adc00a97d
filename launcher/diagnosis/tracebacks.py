"""Reading Python tracebacks from text, and finding the exception that started it all."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from typing import NamedTuple

from ..text import ansi

_MARGIN = re.compile(r"(?:\[rank\d{1,7}\]: ?)?(?: {2,12}[|+] )?")
_FRAME = re.compile(r'\s*File "([^"]{1,500})", line (\d{1,9}|\?+),?(?: in (\S+))?|│ (\S{1,500}):(\d{1,9}) in (\S+)')
_NAME = r"((?:[A-Za-z_<][\w>]{0,80}\.){0,12}(%s))(?::(?: |$)|$)"
_ENDINGS = r"\w{0,80}(?:Error|Exception|Exit|Interrupt|Failed|Quit|Unsupported|Timeout|Iteration|Group)"
_OBVIOUS = re.compile(_NAME % (r"(?!Error\b|nccl)" + _ENDINGS))
_PLAUSIBLE = re.compile(_NAME % r"(?!Warning|Note|Error|Info|Epoch|Step|Loss)_?[A-Z][a-z]\w{0,80}|(?<=\.)\w{1,80}")
_ANY = re.compile(_NAME % r"[^\W\d]\w{0,80}")
_NOISE = re.compile(r"Exception (ignored|in thread)|Error in (atexit|sys\.excepthook)|--- Logging error")
_WRAPPER = re.compile(
    r"raised:\s*$|sub-exceptions?\)|terminated with the following error|Caught \w+ in |"
    r"^\w{1,80}(Error|Exception): "
)
# Code catches these to try something else, so a later error is the real one.
_ROUTINE = {"KeyError", "AttributeError", "StopIteration", "Empty", "IndexError", "ImportError", "ModuleNotFoundError"}
_CLEAN_UP = re.compile(r"destroy|__exit__|close|clean_?up|teardown|shutdown|finali[sz]e|finish|barrier")
_LIBRARY = re.compile(r"-packages/|/lib/python\d|^<frozen")
_SHIM = re.compile(r"/node/(rank/\w+|entry|shim|call|zygote)\.py$")  # the last three, in logs of af99b28


class Frame(NamedTuple):
    file: str
    line: str
    function: str

    def __str__(self) -> str:
        name = self.file.rpartition("-packages/")[2] if "-packages/" in self.file else os.path.basename(self.file)
        return f"{name}:{self.line}" + (f" in {self.function}" if self.function else "")

    @property
    def is_shims(self) -> bool:
        return bool(_SHIM.search(self.file))

    @property
    def is_users(self) -> bool:
        return not (self.is_shims or _LIBRARY.search(self.file))


class Raised:
    """One exception. `handling` is true if it was raised while the one before it was being handled."""

    def __init__(self, handling: bool = False) -> None:
        self.name = ""
        self.lines: list[str] = []
        self.frames: list[Frame] = []
        self.handling = handling

    @property
    def short_name(self) -> str:
        return self.name.rpartition(".")[2]

    @property
    def message(self) -> str:
        return next((line.strip() for line in self.lines if line.strip()), "")


class Chain(NamedTuple):
    """Exceptions from the innermost to the outermost, and the numbers of the lines that they span."""

    links: list[Raised]
    span: list[int]
    ignored: bool = False  # Python printed it and went on

    @property
    def is_noise(self) -> bool:
        first = self.links[0]
        tidying = bool(first.frames) and first.frames[0].function == "_run_finalizers"
        return self.ignored or tidying or (self.span[0] == self.span[1] and first.message.isdigit())  # that is a count

    def root(self) -> Raised:
        for link, outer in zip(self.links, self.links[1:], strict=False):
            retried = link.short_name == "OutOfMemoryError" or "out of memory" in link.message
            tidying = any(_CLEAN_UP.search(frame.function) for frame in outer.frames) or "memory" in outer.message
            rethrown = link.name == outer.name or (link.message and link.message in "\n".join(outer.lines))
            if outer.handling and not (tidying or rethrown) and (retried or link.short_name in _ROUTINE):
                continue
            if link.short_name != "Empty":  # how a DataLoader notices that its worker is dead
                return link
        return self.links[-1]


def frame_of(line: str) -> Frame | None:
    match = _FRAME.match(line)
    return match and Frame(match[1] or match[4], match[2] or match[5], match[3] or match[6] or "")


def place(frames: Iterable[Frame]) -> Frame | None:
    """Return the innermost frame of the user's own code, else the innermost."""
    frames = list(frames)
    return next((frame for frame in reversed(frames) if frame.is_users), frames[-1] if frames else None)


def clean(line: str) -> str:
    line = ansi.strip(line[:4000]).rstrip().rpartition("\r")[2]
    margin = _MARGIN.match(line)
    return line[margin.end() :] if margin else line


def parse(lines: list[str], exact: bool = False) -> list[Chain]:
    """Find the chains in cleaned lines. `exact` text is one chain and nothing else."""
    chains: list[Chain] = []
    chain, current = Chain([], [0, 0]), None
    link, ignored = "", False

    def begin(number: int, inner: bool) -> Raised:
        nonlocal chain, link, ignored
        if not (link or (chain.links and (inner or exact))):
            chain = Chain([], [number, number], ignored)
            chains.append(chain)
        raised = Raised(handling=link == "context")
        chain.links.insert(0 if inner and not link else len(chain.links), raised)
        link, ignored = "", False
        return raised

    for number, line in enumerate(lines):
        text = line.strip()
        opened = current is not None and not current.name
        wraps = current is not None and len(current.lines) < 4 and any(_WRAPPER.search(each) for each in current.lines)
        if "Traceback (most recent call last)" in text:
            inner = text.startswith("Original") or wraps or (exact and not link)
            current = current if opened and not exact else begin(number, inner)
        elif text.startswith(("During handling of the above", "The above exception was the direct")):
            link = "context" if text.startswith("During") else "cause"
        elif _NOISE.match(text) and not exact:
            current, ignored = None, True
        elif (frame := frame_of(line)) and (opened or link or (current is None and not frame.function)):
            current = current if current and opened else begin(number, False)  # a SyntaxError has no heading
            current.frames.append(frame)
        elif opened or current is None or (not exact and not wraps) or (wraps and "raised:" in current.lines[-1]):
            flush = not line.startswith(" ")
            found = _OBVIOUS.match(text) if flush or (opened and not exact) else None
            if not found and flush and (opened or (exact and current is None)):
                found = (_ANY if exact else _PLAUSIBLE).match(text)
            if found:
                current = current if current and opened else begin(number, wraps)
                current.name, current.lines = found[1], [text[found.end() :]]
                chain.span[1] = number
            elif current and not opened:
                current.lines.append(line)
        else:
            current.lines.append(line)
    named = (each._replace(links=[link for link in each.links if link.name]) for each in chains)
    return [each for each in named if each.links]
