"""What `launch wrap` installs in each Python that its COMMAND starts, before that Python's program begins.

If the program is torchrun, deepspeed or accelerate, launch replaces it at once. Any other program runs as ever, and
launch steps in if it calls one of those. Every Python pays for this file, so it imports only what is loaded already.
"""

from __future__ import annotations

import os
import sys

from ..rank import launcher_calls
from ..rank.importing import once_imported
from . import variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from ..system.launchers import Call

# A command line can start a launcher only if it has one of these. system/launchers.py decides whether it does.
_HINTS = ("torchrun", "torch.distributed.", "torch/distributed/", "deepspeed", "accelerate")


def restore_search_path() -> None:
    """Put the working folder on sys.path, if PYTHONPATH would have had an empty entry without wrap."""
    path = os.environ.get("PYTHONPATH", "")
    entries = variables.without_site(path).split(":")
    if variables.EMPTY in path.split(":") and entries != [""] and os.getcwd() not in sys.path[: len(entries)]:
        sys.path.insert(entries.index(""), os.getcwd())


def install() -> None:
    if not (settings := os.environ.get(variables.SETTINGS)):
        return
    words = _own_arguments()
    if _has_a_hint(" ".join(words)):
        from ..system import launchers

        if (call := launchers.call_by_python(words)) and call.starts_a_job:
            from .takeover import replace_this_process

            replace_this_process(call, settings)
            return

    def handle(describe: Callable[[], Call], start: Callable[[], object]) -> object:
        from .takeover import run_in_place_of

        return run_in_place_of(describe(), start, settings)

    launcher_calls.intercept(handle)
    sys.meta_path.insert(0, _ForRunpy())
    once_imported("subprocess", lambda module: _patch_subprocess(module, settings))


def _own_arguments() -> list[str]:
    """Return the interpreter's arguments. At this point sys.argv lacks its options, and the name after -m."""
    if hasattr(sys, "orig_argv"):
        return sys.orig_argv[1:]
    try:
        with open("/proc/self/cmdline", "rb") as file:
            return os.fsdecode(file.read()).split("\0")[1:-1]
    except OSError:
        return []


def _has_a_hint(command: str) -> bool:
    return any(hint in command for hint in _HINTS) or "/ds " in command or command.startswith("ds ")


class _ForRunpy:
    """An entry for sys.meta_path, for a launcher that `runpy.run_module` runs, as under `python -m cProfile -m`.

    runpy executes a module's code without importing it. This gives it code that imports the launcher and calls it.
    """

    def find_spec(self, name: str, *more: Any) -> Any:
        if not _has_a_hint(name):
            return None
        frame: Any = sys._getframe()
        for _ in range(3):  # past importlib's `_find_spec` and `find_spec`
            frame = frame and frame.f_back
        if not frame or frame.f_globals.get("__name__") != "runpy":
            return None
        from ..system import launchers

        spec = name in launchers.NAMES and sys.modules["_frozen_importlib_external"].PathFinder.find_spec(name, *more)
        if spec:
            spec.loader.get_code = lambda _: compile(f"from {name} import main; main()", spec.origin, "exec")
        return spec or None


def _patch_subprocess(module: Any, settings: str) -> None:
    if hasattr(getattr(module, "Popen", None), "_execute_child"):  # a project may have its own subprocess.py
        _follow_into_children(module.Popen, settings)
        _let_launch_finish_after_ctrl_c(module.Popen)


def _follow_into_children(popen: Any, settings: str) -> None:
    """Keep wrap's folder in the PYTHONPATH of the children of a program that sets that variable for them.

    A child whose environment is made from nothing gets wrap's variables only if its command names a launcher.
    """
    plain, folder = popen._execute_child, os.environ.get(variables.FOLDER, "")

    # `Popen.__init__` passes all of these by position, in every Python since 3.8.
    def _execute_child(self: object, args: Any, *more: Any, **named: Any) -> object:
        executable, preexec_fn, close_fds, pass_fds, cwd, given, *rest = more
        env = os.environ if given is None else given
        if all(isinstance(name, str) for name in env):
            command = " ".join(map(str, args)) if isinstance(args, (list, tuple)) else str(args)
            path = os.fsdecode(env.get("PYTHONPATH", ""))
            is_lost = variables.SETTINGS not in env
            if _has_a_hint(command) if is_lost else path != variables.with_site(path):
                ours = {variables.SETTINGS: settings, variables.FOLDER: folder}
                given = {**ours, **env, "PYTHONPATH": variables.with_site(path)}
        return plain(self, args, executable, preexec_fn, close_fds, pass_fds, cwd, given, *rest, **named)

    popen._execute_child = _execute_child


def _let_launch_finish_after_ctrl_c(popen: Any) -> None:
    """Have `subprocess.run` stop a child that is launch, where it would kill it a quarter of a second after Ctrl-C.

    A launch that is killed cannot show how its ranks save, nor give its verdict. wrap waits for it instead.
    """
    plain, folder = popen.kill, os.environ.get(variables.FOLDER, "")

    def kill(self: Any) -> None:
        if isinstance(sys.exc_info()[1], KeyboardInterrupt) and os.path.exists(f"{folder}/{self.pid}"):
            self.terminate()
        else:
            plain(self)

    popen.kill = kill
