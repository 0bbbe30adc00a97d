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
        self.entries: list[str] = []
        self.imported: list[str] = []
        self.settings: list[str] = []  # Hydra's folders
        self._seen: set[str] = set()
        self._library = os.path.dirname(os.__file__) + "/"

    def start(self, kind: str, text: str) -> None:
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
        for spec in specs:
            path = _file(spec)
            is_installed = path.startswith(self._library) or {"site-packages", "dist-packages"} & set(path.split("/"))
            if path and path not in self._seen and not is_installed:
                self.imported.append(path)
                self._read(path, spec.parent or "")

    def _read(self, path: str, package: str) -> None:
        self._seen.add(path)
        with contextlib.suppress(OSError), open(path, "rb") as file:
            self._follow(file.read(), package, os.path.dirname(path))

    def _follow(self, source: str | bytes, package: str, folder: str) -> None:
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return  # it is no Python, or running it will say what is wrong
        for call in ast.walk(tree):
            if isinstance(call, ast.Call):
                self._follow_call(call, folder)
        for node in ast.walk(tree):
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                for name in _names(node, package):
                    self._add(list(_specs(name)))

    def _follow_call(self, call: ast.Call, folder: str) -> None:
        name = _dotted(call.func)
        if name in ("sys.path.insert", "sys.path.append"):  # most often, a folder at or near the file's own
            bases = (os.path.join(folder, up) for up in (".", "..", "../.."))
            guesses = (os.path.join(base, *end) for base in (*bases, ".") for end in (_texts(call), ()))
            sys.path += filter(os.path.isdir, map(os.path.abspath, guesses))
        elif name.endswith("import_module") and call.args and isinstance(call.args[0], ast.Constant):
            self._add(list(_specs(str(call.args[0].value))))
        elif name == "hydra.main":
            paths = (_texts(each.value) for each in call.keywords if each.arg == "config_path")
            self.settings += (os.path.normpath(os.path.join(folder, *path)) for path in paths if path)


def _dotted(node: ast.AST) -> str:
    return f"{_dotted(node.value)}.{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _texts(node: ast.AST) -> list[str]:
    constants = sorted((each for each in ast.walk(node) if isinstance(each, ast.Constant)), key=_place)
    return [each.value for each in constants if isinstance(each.value, str)]


def _place(node: ast.Constant) -> tuple[int, int]:
    return node.lineno, node.col_offset


def _names(node: ast.Import | ast.ImportFrom, package: str) -> list[str]:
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
        parent, spec = spec.name, PathFinder.find_spec(part, folders)  # a full name would need its parent imported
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
