"""The outline of a function that `once_per_machine` was given: its code, and the plain values that it works with.

A later run whose function has another outline wants other work. Every rank has to come to the same outline, so it
leaves out what a rank has of its own, such as its number. Of a settings object it takes only the fields that the code
names, so that another learning rate is no other work.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import os
import re
import types
from typing import Any, Iterator, Mapping

from ..system.digests import digest
from . import path_kinds

_OF_ONE_RANK = re.compile(
    r"(?i)_?((local|global|world|node|group|ddp|dp|tp|pp|my)_)?(rank|process_index)|(.*_)?(device|gpu|pid)(_id)?"
    r"|is_(local_)?(main|master)(_process)?"
)
_MOST_DEPTH, _MOST_VALUES = 8, 100_000


class FunctionOutline:
    """`digest` stands for the function. `texts` has the strings and paths in it, some of which may name its outputs."""

    def __init__(self, function: object) -> None:
        self.texts: set[str] = set()
        self._names = {"name_or_path"}  # those that the code uses. Tokenizers and models are known by this one
        self._functions: set[object] = set()
        self._values_left = _MOST_VALUES
        self._describe(function, 0)  # this first pass finds the names
        self._functions, self._values_left = set(), _MOST_VALUES
        self.digest = digest(self._describe(function, 0))

    def _describe(self, value: Any, depth: int) -> object:
        if isinstance(value, (str, os.PathLike)):
            self.texts.add(text := os.fsdecode(value))
            return text
        if value is None or isinstance(value, (int, float, bytes, enum.Enum, range)):
            return repr(value)
        self._values_left -= 1
        if depth > _MOST_DEPTH or self._values_left < 0:
            return type(value).__name__
        if isinstance(value, (list, tuple)):
            return [self._describe(item, depth + 1) for item in value]
        if isinstance(value, (set, frozenset)):
            return sorted(ascii(self._describe(item, depth + 1)) for item in value)
        if isinstance(value, types.CodeType):
            self._names.update(value.co_names, (each for each in value.co_consts if isinstance(each, str)))
            return value.co_code, value.co_names, self._describe(value.co_consts, depth)
        if isinstance(value, types.FunctionType):
            return self._describe_function(value, depth)
        return self._describe_fields(self._fields(value), depth + 1), type(value).__name__, _native_state(value)

    def _describe_fields(self, fields: Iterator[tuple[object, object]], depth: int) -> object:
        shared = ((name, value) for name, value in fields if not _OF_ONE_RANK.fullmatch(str(name)))
        return sorted(ascii((self._describe(name, depth), self._describe(value, depth))) for name, value in shared)

    def _describe_function(self, function: types.FunctionType, depth: int) -> object:
        code = function.__code__
        if function in self._functions or path_kinds.is_installed(code.co_filename):
            return function.__qualname__
        self._functions.add(function)
        used = {name: function.__globals__[name] for name in _names_in(code) if name in function.__globals__}
        for name, cell in zip(code.co_freevars, function.__closure__ or ()):
            try:
                used[name] = cell.cell_contents
            except ValueError:  # it has not been assigned yet
                continue
        used.update(zip(reversed(code.co_varnames[: code.co_argcount]), reversed(function.__defaults__ or ())))
        used.update(function.__kwdefaults__ or {})
        return self._describe(code, depth), self._describe_fields(iter(used.items()), depth + 1)

    def _fields(self, value: Any) -> Iterator[tuple[object, object]]:
        """Yield what counts of an object, without running any code of its class but a mapping's."""
        if isinstance(value, functools.partial):
            yield from (("", value.func), *enumerate(value.args), *value.keywords.items())
        elif isinstance(value, types.MethodType):
            yield from (("", value.__func__), ("self", value.__self__))
        elif isinstance(value, types.ModuleType) and path_kinds.is_installed(vars(value).get("__file__") or "/bin"):
            if value is os:
                yield "environ", os.environ if self._names & {"environ", "getenv"} else None
        elif isinstance(value, Mapping):
            # A dictionary of settings is read by the keys that the code names. Any other is data.
            named = [key for key in value if isinstance(key, str) and key in self._names]
            yield from ((key, value[key]) for key in (named if named or value is os.environ else value))
        else:
            own = getattr(value, "__dict__", None)
            fields = {**vars(type(value)), **(own if isinstance(own, Mapping) else {})}
            yield from ((name, each) for name, each in fields.items() if name in self._names or name == "__call__")


def _native_state(value: Any) -> str:
    """Return a digest of a small array, or of a native object that pickles as one text, as a tokenizer does."""
    with contextlib.suppress(Exception):
        if type(value).__module__ == "numpy" and value.nbytes < 1 << 20 and not value.dtype.hasobject:
            return digest(value.tobytes())
        if isinstance(getattr(type(value), "__getstate__", None), types.MethodDescriptorType):
            state = value.__getstate__()
            return digest(state) if isinstance(state, (str, bytes)) else ""
    return ""


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
