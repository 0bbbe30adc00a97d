"""The hook by which a Python in a watched command tells the tracer what no system call shows.

That is which variables it reads, which modules it looks for, and why it lists a folder. ../pythons.py has Python import
this file as it starts, and takes the notes. The hook then leaves sys.path, and loads the user's own sitecustomize.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Iterator

_NOTE_PREFIX = "/.launch-note/"
_HOOK = os.path.dirname(__file__)
_LAUNCH = _HOOK.rsplit("/", 3)[0] + "/"
_STANDARD_LIBRARY = os.path.dirname(os.__file__) + "/"
# These read a variable for their caller, as os.getenv, expanduser and string.Template do.
_GO_BETWEENS = ("os", "collections", "_collections_abc", "posixpath", "pathlib", "string", "re", "copy")
# These packages go through all variables only to find their own, or to copy or restore them.
_NOT_LOOKING_FOR_DATA = (
    "unittest", "subprocess", "multiprocessing", "multiprocess", "concurrent", "asyncio", "urllib", "ctypes",
    "platform", "sysconfig", "fsspec", "tqdm", "torch", "triton", "numpy", "numba", "joblib", "loky", "threadpoolctl",
    "datasets", "transformers", "huggingface_hub", "accelerate", "deepspeed", "wandb", "requests", "botocore", "git",
    "rich", "setuptools", "_distutils_hack", "hydra",
)  # fmt: skip
# These functions list the folders of sys.path, for modules or their metadata.
_LIST_FOR_MODULES = (
    ("_frozen_importlib_external", "_fill_cache"), ("importlib", "_fill_cache"), ("importlib", "children"),
    ("importlib_metadata", "children"), ("pkg_resources", "safe_listdir"),
)  # fmt: skip

_access, _getcwd = os.access, os.getcwd  # bound now, since a script may patch `os`
_noted: "set[str]" = set()
_last_listed: "dict[int, object]" = {}  # by id: the names that going through os.environ gave out last


def note(kind: str, text: str = "") -> None:
    _access(f"{_NOTE_PREFIX}{kind}/{text}".replace("\0", "").encode(sys.getfilesystemencoding(), "surrogateescape"), 0)


def _note_once(kind: str, text: str = "") -> None:
    if kind + text not in _noted:
        _noted.add(kind + text)
        note(kind, text)


def _whole(path: "Any") -> str:
    path = os.fsdecode(path)
    return path if path.startswith("/") else f"{_getcwd()}/{path}"


def _package_of(frame: "FrameType") -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_installed(frame: "FrameType") -> bool:
    path = frame.f_code.co_filename
    return path.startswith((_STANDARD_LIBRARY, "<frozen")) or "/site-packages/" in path or "/dist-packages/" in path


def _reader() -> "FrameType | None":
    """Return the frame that wants a variable, or None if that is launch's own."""
    frame = sys._getframe(1)
    while frame.f_back and (
        frame.f_globals is globals() or (_package_of(frame) in _GO_BETWEENS and _is_installed(frame))
    ):
        frame = frame.f_back
    return None if frame.f_code.co_filename.startswith(_LAUNCH) else frame


def _watch_lookups(environ: "Any") -> None:
    """Wrap the function by which a name is encoded. Wrapping the lookup itself would show in a KeyError's traceback."""
    plain_encode = environ.encodekey

    def encode(key: "Any") -> "Any":
        encoded = plain_encode(key)
        # A copy asks for every value, with the very objects that going through the names gave out.
        is_a_lookup = id(key) not in _last_listed and sys._getframe(1).f_code.co_name == "__getitem__"
        frame = _reader() if is_a_lookup else None
        if frame:
            _note_once("library-variable" if _is_installed(frame) else "own-variable", os.fsdecode(key))
        return encoded

    environ.encodekey = encode


def _watch_variables() -> None:
    kind: Any = type(os.environ)
    plain_iterate = kind.__iter__

    def iterate(environ: "Any") -> "Iterator[Any]":
        frame = _reader()
        if frame and not (_is_installed(frame) and _package_of(frame) in _NOT_LOOKING_FOR_DATA):
            _note_once("any-variable")
        names = list(plain_iterate(environ))
        _last_listed.clear()
        if environ is os.environ:  # its names are decoded anew each time. Python shares strings of one letter
            _last_listed.update((id(name), name) for name in names if len(name) > 1)
        return iter(names)

    kind.__iter__ = iterate
    _watch_lookups(os.environ)
    _watch_lookups(os.environb)


def _watch_imports(after_import: "dict[str, Any]") -> None:
    finder = sys.modules["_frozen_importlib_external"].FileFinder
    plain_find = finder.find_spec

    def find_spec(self: "Any", fullname: str, target: object = None) -> "Any":
        # An installed package gains a module only by an upgrade, which shows in its other files.
        if self.path.startswith("/") and not ("." in fullname and "-packages/" in self.path):
            _note_once("module", f"{fullname.rpartition('.')[2]}/{self.path}")
        if "." not in fullname:
            _note_once("top-module", fullname)
        spec = plain_find(self, fullname, target)
        if spec and spec.loader and fullname in after_import:
            plain_exec = spec.loader.exec_module

            def exec_module(module: object) -> None:
                plain_exec(module)
                after_import[fullname](module, note)

            spec.loader.exec_module = exec_module
        return spec

    finder.find_spec = find_spec


def _on_audit_event(event: str, arguments: "Any") -> None:
    if event == "os.listdir" or event == "os.scandir":
        try:
            if not isinstance(arguments[0], int):
                _note_listing(_whole(arguments[0] or "."), sys._getframe(1))
        except Exception:
            pass  # the listing itself will fail in the same way
    elif event == "ctypes.dlsym" and arguments[1] in ("getenv", "environ"):
        _note_once("any-variable")


def _note_listing(folder: str, frame: "FrameType | None") -> None:
    """Say what a folder is listed for: modules and their metadata, a glob pattern, or any name."""
    while frame and frame.f_code.co_filename.startswith(_LAUNCH):  # it serves frozen code
        frame = frame.f_back
    if frame and (_package_of(frame), frame.f_code.co_name) in _LIST_FOR_MODULES:
        note("listing-for-modules", "/" + folder)
        return
    pattern = None
    while frame and _package_of(frame) in ("glob", "pathlib", "fsspec") and pattern is None:
        pattern, frame = _pattern_of(frame, folder), frame.f_back
    note("listing", f"{pattern if pattern and '/' not in pattern and '**' not in pattern else ''}/{folder}")


def _pattern_of(frame: "FrameType", folder: str) -> "str | None":
    """Return the glob pattern that a frame is matching, "" if that is not known, or None to ask its caller."""
    function = frame.f_code.co_name
    if function == "glob" and _package_of(frame) == "fsspec":  # its argument is a whole path
        above, _, name = str(frame.f_locals.get("path")).rpartition("/")
        return name if above == folder.rstrip("/") else ""
    if function == "select_wildcard":  # from 3.13 on, pathlib has only a regular expression by now: (?s:[^/]*\.txt)\z
        expression = getattr(getattr(frame.f_locals.get("match"), "__self__", None), "pattern", "")
        pattern = expression[4:-3].replace("[^/]*", "*").replace("[^/]", "?").replace("\\.", ".").replace("\\-", "-")
        return "" if set(pattern) & set("\\[(+") else pattern
    return str(frame.f_locals.get("pattern") or "") if function in ("_glob1", "glob") else None


def _start() -> None:
    after_import = {}
    if os.environ.pop("_LAUNCH_REDO_MAPS", ""):
        after_import = __import__("_launch_datasets").PATCHES
        del sys.modules["_launch_datasets"]
    sys.path[:] = [entry for entry in sys.path if entry != _HOOK]
    sys.path_importer_cache.pop(_HOOK, None)
    if "_LAUNCH_PYTHONPATH" in os.environ:
        os.environ["PYTHONPATH"] = os.environ.pop("_LAUNCH_PYTHONPATH")
    else:
        del os.environ["PYTHONPATH"]
    if hasattr(sys, "addaudithook"):
        _watch_variables()
        _watch_imports(after_import)
        sys.addaudithook(_on_audit_event)
        note("started")


if __name__ == "sitecustomize":
    _start()
    _this_module = sys.modules.pop(__name__)
    __import__(__name__)  # if the user has none, Python ignores this ImportError as it would its own
