"""Showing a Python process the files that have changed since the command was typed as they were then.

Paths stay the live ones, so `__file__` and outputs are where they always were. What changes is what importing, opening
for reading, `stat` and listing a folder find there. None of this is loaded unless the agent holds a file back.
"""

from __future__ import annotations

import errno
import io
import os
import sys
import time

from .journal import canonical, stamp_of

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterator

_open_descriptor = os.open
_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC


class _Replacement:
    """Stands in for a built-in function. Like one, it is not bound as a method, and pickles by its name."""

    def __init__(self, plain: Any, function: Callable[..., Any]) -> None:
        self.__wrapped__, self._function = plain, function
        self.__name__ = self.__qualname__ = plain.__name__
        self.__module__, self.__doc__ = plain.__module__.replace("posix", "os").lstrip("_"), plain.__doc__

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        try:
            return self._function(self.__wrapped__, *arguments, **keywords)
        except Exception as error:
            while error.__traceback__ and error.__traceback__.tb_frame.f_globals is globals():
                error.__traceback__ = error.__traceback__.tb_next  # the script's traceback is not to show us
            raise

    def __reduce__(self) -> str:
        return str(self.__name__)

    def __eq__(self, other: object) -> bool:
        return other is self or other is self.__wrapped__  # for tests such as `os.stat in os.supports_dir_fd`

    def __hash__(self) -> int:
        return hash(self.__wrapped__)


class _Entry:
    """What `os.scandir` yields for a file or folder that has been removed."""

    def __init__(self, folder: str, name: str) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path)

    def is_symlink(self) -> bool:
        return False

    is_junction = is_symlink

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path)

    def inode(self) -> int:
        return self.stat().st_ino


class _Scan:
    """What `os.scandir` returns for a folder whose entries had to be corrected."""

    def __init__(self, entries: list[object]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[object]:
        return self

    def __next__(self) -> object:
        return next(self._entries)

    def __enter__(self) -> _Scan:
        return self

    def __exit__(self, *_: object) -> None:
        pass

    close = __exit__


class HeldFiles:
    """The files that are held back, and the replacements of Python's functions that serve them.

    `table` has for each `canonical` path its copy's, or "" if it did not exist then, and its live stamp when the
    agent decided. A file that changes after that is live again, since the job may have written it. A removed folder has
    another folder for its copy.
    """

    def __init__(self) -> None:
        self.table: dict[str, tuple[str, str]] = {}
        self._names: set[str] = set()
        self._folders: dict[str, list[str]] = {}  # the names that are held back in each
        self._resolving: set[int] = set()  # the threads that are inside `realpath`, which calls our `lstat`

    def use(self, table: dict[str, tuple[str, str]]) -> None:
        self.table, self._names, self._folders = table, set(map(os.path.basename, table)), {}
        for folder, name in map(os.path.split, table):
            self._folders.setdefault(folder, []).append(name)
        for finder in sys.path_importer_cache.values():
            getattr(finder, "invalidate_caches", int)()

    def knows(self, path: str) -> bool:
        """Tell cheaply whether a path may be in the table."""
        return path.rpartition("/")[2] in self._names

    def copy_of(self, path: Any) -> str | None:
        """Return what to read in place of a path: a copy, "" if it is not to exist, or None for the live file."""
        if not isinstance(path, (str, bytes, os.PathLike)):
            return None
        name = os.fsdecode(path).rstrip("/")
        if not self.knows(name):
            return None
        name = self._resolved(canonical, name)
        if name not in self.table:
            return None
        copy, stamp = self.table[name]
        return copy if stamp_of(name, afresh=True) == stamp else None

    def save_the_edit(self, path: str) -> None:
        """Keep the user's version of a file that is held back, beside it, since the job is about to write over it."""
        if self.copy_of(path) is None or not (stamp := stamp_of(path)):
            return
        with io.FileIO(path) as live:  # which is not replaced
            content, found = live.readall(), os.fstat(live.fileno())
        saved = f"{path}.edited-{time.strftime('%m%d-%H%M%S', time.localtime(found.st_mtime))}"
        if stamp_of(path) == stamp and not os.path.exists(saved):  # or else another rank has been quicker
            with io.FileIO(_open_descriptor(saved, os.O_WRONLY | os.O_CREAT | os.O_EXCL, found.st_mode), "w") as copy:
                copy.write(content)
            said = f"launch: the job opens {path} for writing, so it is no longer held back. Your edit is in {saved}\n"
            os.write(2, os.fsencode(said))

    def _resolved(self, resolve: Callable[[str], str], path: str) -> str:
        thread = sys.modules["_thread"].get_ident()
        if thread in self._resolving:
            return ""
        self._resolving.add(thread)
        try:
            return resolve(path)
        except (OSError, ValueError):
            return ""
        finally:
            self._resolving.discard(thread)

    def _source(self, path: Any) -> Any:
        """Return the path to read, and raise FileNotFoundError for a file that is not to exist."""
        copy = self.copy_of(path)
        if copy == "":
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), os.fspath(path))
        return copy or path

    def _corrections(self, folder: Any) -> dict[str, bool]:
        """Tell for each name that is held back in a folder whether it is to be listed."""
        if folder is not None and not (isinstance(folder, (str, os.PathLike)) and isinstance(os.fspath(folder), str)):
            return {}
        real = self._resolved(os.path.realpath, os.fspath(folder or "."))
        copies = {name: self.copy_of(os.path.join(real, name)) for name in self._folders.get(real, ())}
        return {name: bool(copy) for name, copy in copies.items() if copy is not None}

    def _open(self, plain: Any, file: Any, mode: str = "r", *arguments: Any, **keywords: Any) -> Any:
        is_plain_reading = set(str(mode)) <= set("rbt") and not keywords.get("opener") and len(arguments) < 6
        if is_plain_reading and (source := self._source(file)) is not file:
            keywords["opener"] = lambda _, flags: _open_descriptor(source, flags)  # so its `name` is the live one
        return plain(file, mode, *arguments, **keywords)

    def _open_descriptor(self, plain: Any, path: Any, flags: int, *arguments: Any, **keywords: Any) -> Any:
        is_plain_reading = not flags & _WRITING and keywords.get("dir_fd") is None
        return plain(self._source(path) if is_plain_reading else path, flags, *arguments, **keywords)

    def _look(self, plain: Any, path: Any, *arguments: Any, **keywords: Any) -> Any:
        return plain(self._source(path) if keywords.get("dir_fd") is None else path, *arguments, **keywords)

    def _access(self, plain: Any, path: Any, *arguments: Any, **keywords: Any) -> Any:
        copy = self.copy_of(path) if keywords.get("dir_fd") is None else None
        return plain(path if copy is None else copy, *arguments, **keywords)

    def _listdir(self, plain: Any, path: Any = None) -> Any:
        if not (corrections := self._corrections(path)):
            return plain(path)
        live = [] if self.copy_of(path) else plain(path)
        return [name for name in dict.fromkeys((*live, *corrections)) if corrections.get(name, True)]

    def _scandir(self, plain: Any, path: Any = None) -> Any:
        if not (corrections := self._corrections(path)):
            return plain(path)
        live = {} if self.copy_of(path) else {entry.name: entry for entry in plain(path)}
        names = (name for name in dict.fromkeys((*live, *corrections)) if corrections.get(name, True))
        return _Scan([live.get(name) or _Entry(os.fspath(path or "."), name) for name in names])

    def _mkdir(self, plain: Any, path: Any, *arguments: Any, **keywords: Any) -> Any:
        """Make a folder, and first the removed folders above it, which only seem to exist."""
        above = os.path.dirname(os.fsdecode(path).rstrip("/"))
        if keywords.get("dir_fd") is None and self.copy_of(above):
            self._mkdir(plain, above)
        return plain(path, *arguments, **keywords)

    def install(self) -> None:
        """Replace the functions through which Python reads files."""
        vars(io)["open"] = vars(sys.modules["builtins"])["open"] = _Replacement(io.open, self._open)
        vars(io)["open_code"] = _Replacement(io.open_code, self._look)
        ours: dict[str, Callable[..., Any]] = {
            "open": self._open_descriptor, "stat": self._look, "lstat": self._look, "access": self._access,
            "listdir": self._listdir, "scandir": self._scandir, "mkdir": self._mkdir,
        }  # fmt: skip
        vars(os).update({name: _Replacement(getattr(os, name), function) for name, function in ours.items()})
        # These keep the functions that they found when they were imported, as `--preload` or a .pth file may have done.
        if tokenize := sys.modules.get("tokenize"):
            vars(tokenize)["_builtin_open"] = io.open
        if accessor := getattr(sys.modules.get("pathlib"), "_NormalAccessor", None):  # up to Python 3.10
            for name in ours.keys() & vars(accessor).keys():
                setattr(accessor, name, io.open if accessor.open == io.open and name == "open" else getattr(os, name))
        self._install_for_imports(sys.modules["_frozen_importlib_external"])

    def _install_for_imports(self, machinery: Any) -> None:
        """Change the parts of importlib/_bootstrap_external.py that touch the disk, which use neither `os` nor `io`.

        Finders of editable installs and of test runners end in the same loader, so they are covered too.
        """
        source_loader, finder = machinery.SourceFileLoader, machinery.FileFinder
        plain_get_data, plain_fill_cache = source_loader.get_data, finder._fill_cache

        def get_data(loader: Any, path: str) -> Any:
            return plain_get_data(loader, self._source(path))

        def _fill_cache(folder: Any) -> None:
            plain_fill_cache(folder)
            folder._path_cache.update(name for name, listed in self._corrections(folder.path).items() if listed)

        source_loader.get_data, finder._fill_cache = get_data, _fill_cache
        machinery._path_stat = os.stat
