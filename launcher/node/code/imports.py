"""A program that lists the project's files that some Python code imports, and runs none of them.

`sources.py` starts it in the job's interpreter, so that modules are found as the job would find them. Its arguments are
pairs: `script PATH`, `module NAME` or `code TEXT`. It prints three lists as JSON: the modules' entry files, the
imported files, and Hydra's folders of settings. Installed packages are not followed.
"""

from __future__ import annotations

import ast
import contextlib
import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from typing import Iterator


class _Walk:
    """A walk through the syntax trees of the files that import each other, which collects their paths."""

    def __init__(self) -> None:
        self.entries: list[str] = []  # the file that `python -m NAME` runs, for each module
        self.imported: list[str] = []
        self.settings: list[str] = []  # the folders that @hydra.main names as its config_path
        self._seen: set[str] = set()
        self._stdlib = os.path.dirname(os.__file__) + "/"

    def start(self, kind: str, text: str) -> None:
        """Walk from one pair of arguments, with sys.path[0] set as Python would set it for that kind."""
        sys.path[0] = os.path.dirname(os.path.realpath(text)) if kind == "script" else os.getcwd()
        if kind == "code":
            self._follow(text, "", "")
        elif kind == "script":
            self._read(text, "")
        else:
            specs = list(_specs(text + ".__main__"))
            if specs and specs[-1].name.startswith(text) and _file(specs[-1]):
                self.entries.append(_file(specs[-1]))
            self._add(specs)

    def _add(self, specs: list[ModuleSpec]) -> None:
        """Record and read each of these modules that is the project's own and has not been seen yet."""
        for spec in specs:
            path = _file(spec)
            is_installed = path.startswith(self._stdlib) or {"site-packages", "dist-packages"} & set(path.split("/"))
            if path and path not in self._seen and not is_installed:
                self.imported.append(path)
                self._read(path, spec.parent or "")

    def _read(self, path: str, package: str) -> None:
        self._seen.add(path)
        with contextlib.suppress(OSError), open(path, "rb") as file:
            self._follow(file.read(), package, os.path.dirname(path))

    def _follow(self, source: str | bytes, package: str, folder: str) -> None:
        """Follow the imports in a file's source. Calls are looked at first, since they may extend sys.path."""
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return  # either this is not Python, or the job itself will report the error
        for call in ast.walk(tree):
            if isinstance(call, ast.Call):
                self._follow_call(call, folder)
        for node in ast.walk(tree):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                for name in _imported_names(node, package):
                    self._add(list(_specs(name)))

    def _follow_call(self, call: ast.Call, folder: str) -> None:
        """Handle a call that extends sys.path, imports a module by name, or names Hydra's folder of settings."""
        name = _dotted_name(call.func)
        if name in ("sys.path.insert", "sys.path.append"):
            # The argument cannot be evaluated, but is most often a folder at or near the file's own. So add those
            # folders and the working one, each with and without the call's strings appended.
            bases = (os.path.join(folder, up) for up in (".", "..", "../.."))
            guesses = (os.path.join(base, *end) for base in (*bases, ".") for end in (_string_literals(call), ()))
            sys.path += filter(os.path.isdir, map(os.path.abspath, guesses))
        elif name.endswith("import_module") and call.args and isinstance(call.args[0], ast.Constant):
            self._add(list(_specs(str(call.args[0].value))))
        elif name == "hydra.main":
            paths = (_string_literals(each.value) for each in call.keywords if each.arg == "config_path")
            self.settings += (os.path.normpath(os.path.join(folder, *path)) for path in paths if path)


def _dotted_name(node: ast.AST) -> str:
    return f"{_dotted_name(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _string_literals(node: ast.AST) -> list[str]:
    constants = sorted((each for each in ast.walk(node) if isinstance(each, ast.Constant)), key=_position)
    return [each.value for each in constants if isinstance(each.value, str)]


def _position(node: ast.Constant) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _imported_names(node: ast.Import | ast.ImportFrom, package: str) -> list[str]:
    """Return the absolute names that an import in `package` may load: `from a import b` gives `a.b`."""
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    base = package.rsplit(".", node.level - 1)[0] if node.level else ""
    return [".".join(filter(None, (base, node.module, alias.name))) for alias in node.names]


def _specs(name: str) -> Iterator[ModuleSpec]:
    """Yield each package on the way to a module, and then the module, as far as they exist."""
    first, *rest = name.split(".")
    spec = next(filter(None, (finder.find_spec(first, None) for finder in sys.meta_path if first)), None)
    while spec:
        yield spec
        if not rest or spec.submodule_search_locations is None:
            return
        folders, part = list(spec.submodule_search_locations), rest.pop(0)
        # Ask for the last part only: the full name would need its parent package to be imported.
        parent, spec = spec.name, PathFinder.find_spec(part, folders)
        if spec:
            spec.name = f"{parent}.{part}"
            if spec.submodule_search_locations is not None:
                inside = (os.path.join(folder, part) for folder in folders)
                spec.submodule_search_locations = list(filter(os.path.isdir, inside))


def _file(spec: ModuleSpec) -> str:
    return spec.origin if spec.has_location and spec.origin and os.path.isfile(spec.origin) else ""


def main() -> None:
    walk = _Walk()
    sys.path.insert(0, "")
    for kind, text in zip(sys.argv[1::2], sys.argv[2::2]):
        walk.start(kind, text)
    print("\n" + json.dumps([walk.entries, walk.imported, walk.settings]))
