"""Data that is declared once, as a class: mypy checks the code that uses it, and `load` the JSON that it comes in.

Making a dataclass takes a good part of a millisecond, and every job would wait for some fifty of them, twice.
Python 3.8 evaluates a record's annotations, so a node's records spell them as `List[int]` and `Optional[str]`.
"""

from __future__ import annotations

import collections.abc
import json
import re
import types
from typing import TYPE_CHECKING, Any, Literal, NewType, NoReturn, TypeVar, Union, get_args, get_origin, get_type_hints

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform():
        return lambda cls: cls


T = TypeVar("T")
Word = NewType("Word", str)  # an id or an address that is safe in a path and in a variable
_UNIONS = (Union, getattr(types, "UnionType", Union))
_DECLARED: dict[type, dict[str, Any]] = {}


@dataclass_transform()
class Record:
    def __init__(self, *in_order: object, **by_name: object) -> None:
        fields = _declared(type(self))
        given = dict(zip(fields, in_order), **by_name)
        for name in fields:
            if name not in given and not hasattr(self, name):
                raise TypeError(f"{name} is missing")
            setattr(self, name, given[name] if name in given else getattr(self, name))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"


def is_word(text: str) -> bool:
    return bool(re.fullmatch(r"([\w:][\w.:%-]{0,254})?", text))


def unreachable(value: NoReturn) -> NoReturn:
    """End a dispatch with this, and mypy names any case that it lacks."""
    raise AssertionError(f"nothing handles {value!r}")


def dumps(value: object) -> str:
    """Return the JSON of a record, or of anything that holds records."""
    return json.dumps(value, separators=(",", ":"), default=vars)


def loads(kind: type[T], text: str | bytes) -> T:
    """Raises ValueError unless the text is the JSON of such a record."""
    try:
        return load(kind, json.loads(text))
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def load(kind: type[T], value: object) -> T:
    """Build a record or a dataclass from parsed JSON, or raise TypeError. Fields that it does not know are ignored."""
    if not isinstance(value, dict):
        raise TypeError(f"expected an object for {kind.__name__}")
    found = {}
    for name, annotation in _fields(kind).items():
        if name in value:
            try:
                found[name] = _checked(annotation, value[name])
            except TypeError:
                raise TypeError(f"{name} has the wrong type") from None
    return kind(**found)


def _declared(kind: type) -> dict[str, Any]:
    """Return each field's annotation as it was written."""
    if kind not in _DECLARED:
        inherited = (getattr(base, "__annotations__", {}) for base in reversed(kind.__mro__))
        _DECLARED[kind] = {name: annotation for each in inherited for name, annotation in each.items()}
    return _DECLARED[kind]


def _fields(kind: type) -> dict[str, Any]:
    """Evaluating takes time, and only annotations that are text need it."""
    if str in map(type, _declared(kind).values()):
        _DECLARED[kind] = get_type_hints(kind)
    return _DECLARED[kind]


def _checked(annotation: Any, value: object) -> object:
    if annotation in (str, int, bool, type(None)):
        fits = isinstance(value, annotation)
    elif annotation is float:
        fits = isinstance(value, (int, float))
    elif annotation is Word:
        fits = isinstance(value, str) and is_word(value)
    elif annotation is Any:
        fits = True
    elif get_origin(annotation):
        return _checked_generic(get_origin(annotation), get_args(annotation), value)
    else:
        return load(annotation, value)
    if not fits:
        raise TypeError
    return value


def _checked_generic(origin: object, parts: tuple[Any, ...], value: object) -> object:
    if origin in _UNIONS:
        for choice in parts:
            try:
                return _checked(choice, value)
            except TypeError:
                continue
    elif origin in (list, collections.abc.Sequence) and isinstance(value, list):
        return [_checked(parts[0], item) for item in value]
    elif origin is dict and isinstance(value, dict):
        return {key: _checked(parts[1], item) for key, item in value.items()}
    elif origin is Literal and value in parts:
        return value
    raise TypeError
