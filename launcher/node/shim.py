"""Runs a Python script as `__main__`, just as the interpreter would, and tells the agent how it ends.

Every rank pays for this file's imports, and a script's folder can shadow any module, so they are built-in ones.
"""

from __future__ import annotations

import faulthandler
import io
import os
import sys

FDS = "_LAUNCH_FDS"  # the variable that names the descriptors that the agent left open
STACK_SIGNAL = 41  # a real-time signal: USR1 and USR2 belong to the script
HERE = os.path.dirname(__file__)


def main() -> None:
    run(sys.argv[1], sys.argv[2], sys.argv[3:])


def search_path(mode: str, target: str) -> list[str]:
    """Return what the interpreter would put in front of sys.path."""
    if mode == "script" and _is_package(target):
        return [os.path.abspath(target)]
    if getattr(sys.flags, "safe_path", False):
        return []
    return [os.path.dirname(os.path.realpath(target)) if mode == "script" else os.getcwd()]


def run(mode: str, target: str, args: list[str]) -> None:
    fds = {name: int(fd) for name, fd in (pair.split("=") for pair in os.environ.pop(FDS).split())}
    for fd in fds.values():
        os.set_inheritable(fd, False)
    _arm(fds["crash"], fds["stacks"])
    if "stdin" not in fds and "PYTHONBREAKPOINT" not in os.environ:
        sys.breakpointhook = _no_debugger
    pid = os.getpid()
    module = type(sys)("__main__")
    module.__dict__.update(__builtins__=sys.modules["builtins"], __annotations__={})
    _replaced.append(sys.modules["__main__"])
    sys.modules["__main__"] = module
    sys.argv[:] = ["-m" if mode == "module" else target, *args]
    try:
        if mode == "function":
            from .call import call

            call(fds["payload"], fds["value"])
        elif mode == "module" or _is_package(target):
            import runpy

            sys.path[:0] = search_path(mode, target)
            runpy._run_module_as_main(*((target,) if mode == "module" else ("__main__", False)))  # type: ignore[attr-defined]
        else:
            path = os.path.join(os.getcwd(), target)
            machinery = sys.modules["_frozen_importlib_external"]
            kind = machinery.SourcelessFileLoader if path.endswith(".pyc") else machinery.SourceFileLoader
            loader = kind("__main__", path)
            module.__dict__.update(__file__=path, __cached__=None, __loader__=loader)
            sys.path[:0] = search_path(mode, target)
            if path.endswith(".pyc"):
                exec(loader.get_code("__main__"), module.__dict__)
            else:
                exec(compile(loader.get_data(path), path, "exec", dont_inherit=True), module.__dict__)
    except SystemExit as leaving:
        if leaving.code and os.getpid() == pid:
            _report(fds["report"], "exit", _hide_own_frames(leaving))
        raise
    except BaseException as error:
        clean = _hide_own_frames(error).__traceback__
        if os.getpid() == pid:
            _report(fds["report"], "raise", error)
        # The interpreter sets the exit status; the script's own hook prints, without our frames.
        hook = sys.excepthook
        sys.excepthook = lambda kind, value, _: hook(kind, value.with_traceback(clean), clean)
        raise


_replaced: list[object] = []  # the module that is running us must outlive its place in sys.modules


def _is_package(target: str) -> bool:
    return os.path.isdir(target) or target.endswith((".zip", ".pyz"))


def _arm(crash: int, stacks: int) -> None:
    """Send fatal signals through the agent's pipe, which holds the process until the agent has measured."""
    enable = faulthandler.enable
    enable(crash)
    faulthandler.register(STACK_SIGNAL, stacks)

    def keep_ours(file: object = None, *args: object, **kwargs: object) -> None:
        # torch's @record asks for stderr, which is where the agent copies the dump anyway.
        enable(crash if file in (None, 2, sys.stderr) else file, *args, **kwargs)  # type: ignore[arg-type]

    def after_fork() -> None:
        # A DataLoader worker installs handlers that die at once. Go in front of them; they still run.
        worker = sys.modules.get("torch.utils.data._utils.signal_handling")
        install = getattr(worker, "_set_worker_signal_handlers", None)
        if worker and install:

            def install_then_arm() -> None:
                faulthandler.disable()
                install()
                enable(crash)

            worker.__dict__["_set_worker_signal_handlers"] = install_then_arm

    faulthandler.enable = keep_ours
    os.register_at_fork(after_in_child=after_fork)


def _no_debugger(*_: object, **__: object) -> None:
    caller = sys._getframe(1)
    place = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
    if place not in _skipped:
        _skipped.add(place)
        rank = os.environ.get("RANK", "N")
        os.write(
            2, os.fsencode(f"breakpoint() at {place} was skipped. To stop there, launch with --debug-rank {rank}\n")
        )


_skipped: set[str] = set()


def _hide_own_frames(error: BaseException) -> BaseException:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_code.co_filename.startswith(HERE):
        frames = frames.tb_next
    return error.with_traceback(frames)


def render(error: BaseException) -> str:
    """Format a traceback through the interpreter's own printer."""
    stderr, sys.stderr = sys.stderr, io.StringIO()
    try:
        sys.__excepthook__(type(error), error, error.__traceback__)
        return sys.stderr.getvalue()
    finally:
        sys.stderr = stderr


def _report(fd: int, kind: str, error: BaseException) -> None:
    """Tell the agent, and wait while it looks at this process's mappings."""
    text = render(error)
    if len(text) > 60000:
        text = text[:30000] + "\n...\n" + text[-30000:]
    torch = str(getattr(sys.modules.get("torch"), "__version__", ""))
    body = f"{kind} {torch}\n{text}".replace("\0", " ").encode(errors="backslashreplace") + b"\0"
    try:
        while body:
            body = body[os.write(fd, body) :]
        os.read(fd, 1)
    except OSError:
        pass  # the script closed our descriptor; its stderr still tells the story
