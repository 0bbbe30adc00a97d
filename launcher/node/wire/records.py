"""`Record`, the base class of launch's messages and stored files, and their conversion to and from JSON.

A record's fields are declared once, as annotations: mypy checks the code that uses them, and `load` checks the JSON
that they come in. Python 3.8 evaluates those annotations, so a node's records spell them as `List[int]` and
`Optional[str]`.
"""

from __future__ import annotations

import collections.abc
import functools
import json
import re
import types
from typing import (
    TYPE_CHECKING,
    Any,
    Literal,
    NewType,
    NoReturn,
    TypeVar,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

if TYPE_CHECKING:
    from typing_extensions import dataclass_transform
else:

    def dataclass_transform():
        return lambda cls: cls


T = TypeVar("T")
Word = NewType("Word", str)  # an id or an address that is safe in a path and in a variable
_UNIONS = (Union, getattr(types, "UnionType", Union))


@dataclass_transform()
class Record:
    """Data whose annotations are its fields, and whose class attributes are their defaults, as in a dataclass.

    The constructor raises TypeError for an argument that is unknown, surplus, given twice or missing. `load` skips
    unknown fields instead, since a later release may have written them.
    """

    def __init__(self, /, *in_order: object, **by_name: object) -> None:
        kind: type = type(self)
        fields = _field_names(kind)
        if extra := in_order[len(fields) :]:
            # The message names only their types, since a value may be a secret.
            kinds = ", ".join(type(value).__name__ for value in extra)
            raise TypeError(f"{kind.__name__} takes only ({', '.join(fields)}), and got {len(extra)} more: {kinds}")
        given = dict(zip(fields, in_order))
        mistakes = {
            "unknown arguments": [name for name in by_name if name not in fields],
            "arguments given twice": [name for name in by_name if name in given],
            "missing arguments": [
                name for name in fields if not (name in given or name in by_name or hasattr(kind, name))
            ],
        }
        if found := [f"{what}: {', '.join(names)}" for what, names in mistakes.items() if names]:
            raise TypeError(f"{kind.__name__} has {'; '.join(found)}")
        given.update(by_name)
        for name in fields:
            setattr(self, name, given[name] if name in given else getattr(kind, name))

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and vars(other) == vars(self)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({vars(self)})"


def is_word(text: str) -> bool:
    """Tell whether a text may be a `Word`, as "node-1.lab", "fe80::1%eth0" and "" may, and "../x" and "-x" may not."""
    return bool(re.fullmatch(r"([\w:][\w.:%-]{0,254})?", text))


def unreachable(value: NoReturn) -> NoReturn:
    """Mark the end of a dispatch on types, so that mypy names any case that the dispatch lacks."""
    raise AssertionError(f"nothing handles {value!r}")


def dumps(value: object) -> str:
    """Return the JSON of a record, or of anything that holds records."""
    return json.dumps(value, separators=(",", ":"), default=vars)


def loads(kind: type[T], text: str | bytes) -> T:
    """Build a record from JSON text, or raise ValueError."""
    try:
        return load(kind, json.loads(text))
    except (TypeError, RecursionError) as error:
        raise ValueError(str(error)) from None


def load(kind: type[T], value: object) -> T:
    """Build a record or a dataclass from parsed JSON, or raise TypeError. Fields that it does not know are ignored."""
    if not isinstance(value, dict):
        raise TypeError(f"expected an object for {kind.__name__}")
    found = {}
    for name, annotation in _field_types(cast(type, kind)).items():
        if name in value:
            try:
                found[name] = _checked(annotation, value[name])
            except TypeError:
                raise TypeError(f"{name} has the wrong type") from None
    return kind(**found)


@functools.lru_cache(maxsize=None)
def _field_names(kind: type) -> tuple[str, ...]:
    """List a class's fields in the order of its constructor's arguments, the inherited ones first."""
    names = (name for base in reversed(kind.__mro__) for name in getattr(base, "__annotations__", {}))
    return tuple(dict.fromkeys(names))


@functools.lru_cache(maxsize=None)
def _field_types(kind: type) -> dict[str, Any]:
    return get_type_hints(kind)


def _checked(annotation: Any, value: object) -> object:
    """Return a parsed JSON value as the annotated type, with its records built, or raise TypeError."""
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
