"""Finding which of a script's variables keep tensors, so that a verdict can name the one that has filled a GPU.

The search begins at the variables of the frames in a traceback, and goes breadth first, so each tensor gets a short
name. A tensor belongs to the longest container on the way to it: all of `log[i]["out"]` belong to `log`.
"""

from __future__ import annotations

import gc
import sys

from . import places, variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Callable

_DEEPEST = 12
_LONG, _SAMPLE = 2000, 60  # a container this long is searched only if this many objects from its ends lead to a tensor
_REGISTRIES = ("._modules", "._parameters", "._buffers")  # the dicts in which torch's modules keep attributes


class Found:
    """The tensors of one variable. `length` is that of its container, or 0 if it is a tensor by itself."""

    def __init__(self, name: str, is_a_librarys: bool = False) -> None:
        self.name, self.length, self.is_a_librarys = name, 0, is_a_librarys
        self.is_a_state_dict = self.has_state_dicts = False
        self.tensors: list[object] = []


def search(frames: list[FrameType], is_wanted: Callable[[object], bool], has_time: Callable[[], bool]) -> list[Found]:
    """Find the wanted tensors that the frames' variables lead to, or the global ones of the user's modules."""
    users = [frame for frame in frames if places.is_users(frame.f_code.co_filename)]
    roots = [variables.of_frame(frame) for frame in users]
    for module in list(sys.modules.values()):
        namespace = variables.attributes(module)
        if type(file := namespace.get("__file__")) is str and places.is_users(file):
            roots.append(variables.of_namespace(namespace))
    searcher = _Searcher(is_wanted, has_time)
    for each in roots:
        searcher.search(each)
    for frame in frames:
        if frame not in users:
            searcher.search(variables.of_frame(frame), is_a_librarys=True)
    return list(searcher.found.values())


class _Searcher:
    def __init__(self, is_wanted: Callable[[object], bool], has_time: Callable[[], bool]) -> None:
        self.found: dict[str, Found] = {}
        self._is_wanted, self._has_time = is_wanted, has_time
        self._seen: dict[int, object] = {}  # by id. The objects are kept, so that no id comes twice
        self._state_dicts: set[str] = set()  # their names
        self._with_state_dicts: set[str] = set()  # the names of the containers that have some as their items

    def search(self, roots: list[tuple[str, object]], is_a_librarys: bool = False) -> None:
        # Each entry has an object, its name, and the name and length of the longest container on the way to it.
        level = [(value, name, "", 0) for name, value in roots]
        for _ in range(_DEEPEST):
            below = []
            for value, name, container, longest in level:
                if not self._has_time():
                    return
                if id(value) in self._seen or not gc.is_tracked(value):  # numbers and strings are not tracked
                    continue
                self._seen[id(value)] = value
                if self._is_wanted(value):
                    found = self.found.setdefault(container or name, Found(container or name, is_a_librarys))
                    found.is_a_state_dict = found.name in self._state_dicts
                    found.has_state_dicts = found.name in self._with_state_dicts
                    found.length = max(found.length, longest)
                    found.tensors.append(value)
                    continue
                length = variables.length(value) or 0
                if length > _LONG and not self._seems_to_have_tensors(value):
                    continue
                parts = variables.parts(value)
                if name.endswith(_REGISTRIES):
                    name, parts = name.rpartition(".")[0], [(_as_an_attribute(key), part) for key, part in parts]
                elif length and any(key.endswith(".weight']") for key, _ in parts[:_SAMPLE]):
                    if container and "[i]" in name:  # a list of state dicts is counted by its own length
                        self._with_state_dicts.add(container)
                    else:
                        container, longest = name, length
                        self._state_dicts.add(name)
                elif length > max(longest, 1):
                    container, longest = name, length
                below += [(part, name + key[:40], container, longest) for key, part in parts]
            level = below

    def _seems_to_have_tensors(self, container: object) -> bool:
        """Look at a few items of a long container. A data set of millions of records would use up the time."""
        items = gc.get_referents(container)
        queue = items[:3] + items[-3:]
        for index, value in enumerate(queue):
            if index > _SAMPLE or self._is_wanted(value):
                return index <= _SAMPLE
            if gc.is_tracked(value) and (variables.length(value) or 0) < _LONG:
                queue += [part for _, part in variables.parts(value)[:_SAMPLE]]
        return False


def _as_an_attribute(key: str) -> str:
    """Turn "['encoder']" into ".encoder", and the number of a layer into "[i]"."""
    word = key[2:-2]
    return f".{word}" if word.isidentifier() else "[i]"
