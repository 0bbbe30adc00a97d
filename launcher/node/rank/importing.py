"""Import hooks that act on a module once the user's script has imported it, without importing it for the script.

With these, our code inside a rank patches torch and multiprocessing, if and when they are loaded.
"""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable


class AfterImport:
    """An entry for sys.meta_path that calls a function with a module, as soon as that module has run."""

    def __init__(self, calls: dict[str, Callable[[Any], None]]) -> None:
        self._calls = calls

    def find_spec(self, name: str, *more: Any) -> Any:
        if name not in self._calls:
            return None
        specs = (finder.find_spec(name, *more) for finder in sys.meta_path[sys.meta_path.index(self) + 1 :])
        spec: Any = next(filter(None, specs), None)
        if spec and spec.loader:
            plain = spec.loader.exec_module  # another `AfterImport` may have wrapped this already

            def exec_module(module: object) -> None:
                vars(spec.loader).pop("exec_module", None)
                plain(module)
                self._calls[name](module)

            spec.loader.exec_module = exec_module
        return spec


def once_imported(name: str, call: Callable[[Any], None]) -> None:
    """Call a function with a module: now if it is loaded, or else as soon as it is."""

    def imported(module: object) -> None:
        if finder in sys.meta_path:
            sys.meta_path.remove(finder)
        call(module)

    finder = AfterImport({name: imported})
    if name in sys.modules:
        call(sys.modules[name])
    else:
        sys.meta_path.insert(0, finder)
