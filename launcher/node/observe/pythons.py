"""The tracer's side of the hook that each Python in a watched command gets: putting it in, and taking its notes.

As a Python starts, the tracer adds hook/ to its PYTHONPATH, which the hook takes out again before the script runs. No
other process sees that, and no script that sets PYTHONPATH can undo it. A note is a call of access(2) on a path that
does not exist: NOTE_PREFIX, a kind, a slash and a text.
"""

from __future__ import annotations

import os
import re
import struct

from .tracee import Tracee
from .uses import Uses

NOTE_PREFIX = "/.launch-note/"  # hook/sitecustomize.py has it too
_HOOK = os.fsencode(os.path.join(os.path.dirname(__file__), "hook"))
# With -E, -I or -S, Python would not load the hook.
_ISOLATES = re.compile(rb"-[bBdiOPqRsuvx]*[EIS].*")
_OTHER_OPTION = re.compile(rb"-[bBdiOPqRsuvx]+|-[WX].*")


def is_python(program: str) -> bool:
    return bool(re.fullmatch(r"python(3(\.\d+)?[dmt]*)?", program.rpartition("/")[2]))


class Pythons:
    """The Python processes of one command. `redo_maps` is handed on to the hook."""

    def __init__(self, uses: Uses, redo_maps: bool) -> None:
        self._uses, self._redo_maps = uses, redo_maps
        self._starting: set[int] = set()  # those whose hook has not run yet
        self._purposes: dict[tuple[int, str], str | None] = {}  # of the latest listing, by thread and folder

    def hook_into(self, thread: Tracee, program: str) -> bool:
        """Have a process that has just become `program` load the hook. Return whether it will."""
        if not is_python(program):
            return False
        # The stack of a new program holds argc, argv, the environment and the auxiliary vector, in that order.
        top = thread.stack_pointer()
        argv = thread.pointers(top + 8)
        first_word = self._first_telling_word(list(map(thread.string, argv[1:])))
        if first_word in (b"-V", b"-VV", b"--version"):
            return False
        if _ISOLATES.fullmatch(first_word) or b":" in _HOOK:
            self._uses.may_read_any_variable = True
            return False
        variables = {address: thread.string(address) for address in thread.pointers(top + 8 * (len(argv) + 2))}
        with open(f"/proc/{thread.tid}/auxv", "rb") as file:
            auxiliary = file.read()

        def push(text: bytes) -> int:
            nonlocal top
            top -= len(text) + 1
            thread.write(top, text + b"\0")
            return top

        old = next((text for text in variables.values() if text.startswith(b"PYTHONPATH=")), b"")
        new = push(b"PYTHONPATH=" + b":".join(filter(None, (_HOOK, old.partition(b"=")[2]))))
        pointers = [len(argv), *argv, 0, *(new if old and text == old else at for at, text in variables.items())]
        pointers.append(push(b"_LAUNCH_" + old) if old else new)
        if self._redo_maps:
            pointers.append(push(b"_LAUNCH_REDO_MAPS=1"))
        table = struct.pack(f"{len(pointers) + 1}Q", *pointers, 0) + auxiliary
        top = (top - len(table)) // 16 * 16
        thread.write(top, table)
        thread.set_stack_pointer(top)
        self._starting.add(thread.tid)
        return True

    @staticmethod
    def _first_telling_word(words: list[bytes]) -> bytes:
        """Return the first of Python's arguments that is no harmless option."""
        while words and _OTHER_OPTION.fullmatch(words[0]):
            words = words[2 if words[0] in (b"-W", b"-X") else 1 :]
        return words[0] if words else b""

    def finish(self) -> None:
        if self._starting:
            self._uses.may_read_any_variable = True

    def purpose_of_listing(self, thread: Tracee, folder: str) -> str | None:
        """Say what a thread lists a folder for, as `Uses.list` takes it."""
        return None if thread.tid in self._starting else self._purposes.get((thread.tid, folder), "")

    def on_note(self, thread: Tracee, note: str) -> None:
        uses = self._uses
        kind, _, text = note[len(NOTE_PREFIX) :].partition("/")
        name, _, path = text.partition("/")
        if kind == "started":
            self._starting.discard(thread.tid)
        elif kind == "own-variable":
            uses.variables_by_own_code.add(text)
        elif kind == "library-variable":
            uses.variables_by_libraries.add(text)
        elif kind == "any-variable":
            uses.may_read_any_variable = True
        elif kind == "top-module":
            uses.top_modules.add(name)
        elif kind == "module":
            uses.modules_sought.setdefault(uses.resolve(path), set()).add(name)
        elif kind in ("listing", "listing-for-modules"):
            self._purposes[thread.tid, uses.resolve(path)] = name if kind == "listing" else None
        elif kind == "written":
            uses.write(path)
