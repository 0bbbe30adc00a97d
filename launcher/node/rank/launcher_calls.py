"""Intercepts the functions by which a Python program starts torchrun, deepspeed or accelerate in its own process.

`launch wrap` puts launch in their place this way, and a rank tells its agent of such a call. Nothing is imported until
one of those launchers is.
"""

from __future__ import annotations

import sys

from .importing import once_imported

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    from ..system.launchers import Call

    # It gets a function that describes the call, and one that makes it.
    Handler = Callable[[Callable[[], Call], Callable[[], object]], object]

# By module, the function that every way of starting that launcher passes through. It takes one argument, `args`.
_FUNCTIONS = {
    "torch.distributed.run": "run", "accelerate.commands.launch": "launch_command", "deepspeed.launcher.runner": "main",
}  # fmt: skip


def intercept(handler: Handler) -> None:
    """Have `handler` called in place of each launcher, from the moment at which that is imported."""

    def patch(module: Any) -> None:
        import functools

        name = _FUNCTIONS[module.__name__]
        if not (original := getattr(module, name, None)):
            return

        @functools.wraps(original)
        def intercepted(args: Any = None) -> object:
            return handler(lambda: _call_of(module, args), lambda: original(args))

        setattr(module, name, intercepted)

    for name in _FUNCTIONS:
        once_imported(name, patch)


def _call_of(module: Any, args: Any) -> Call:
    """Write a call as the command line that would have made it. Only deepspeed's `args` are not parsed yet."""
    from ..system import launchers

    if module.__name__ == launchers.DEEPSPEED:
        return launchers.Call(launchers.DEEPSPEED, [str(word) for word in (sys.argv[1:] if args is None else args)])
    if module.__name__ == launchers.ACCELERATE_LAUNCH:
        return launchers.Call(launchers.ACCELERATE_LAUNCH, _words_of(module.launch_command_parser(), args))
    # See `get_use_env` in torch/distributed/run.py.
    name = launchers.TORCHRUN if getattr(args, "use_env", True) else launchers.OLD_TORCHRUN
    return launchers.Call(name, _words_of(module.get_args_parser(), args))


def _words_of(parser: Any, args: Any) -> list[str]:
    """Return words that an argparse parser would turn into `args`. A flag that has its default is left out."""
    defaults, words = parser.parse_args(["script"]), []
    typed = getattr(args, "nondefault", ())  # accelerate notes these, since they win over its config file
    for action in parser._actions:
        flags = [each for each in action.option_strings if each.startswith("--")]
        value = getattr(args, action.dest, None)
        if not flags or value is None or (value == getattr(defaults, action.dest, value) and action.dest not in typed):
            continue
        if action.nargs == 0:
            words += flags[:1] if bool(value) == bool(action.const) else []
        elif isinstance(value, (list, tuple)):
            words.append(f"{flags[0]}={','.join(map(str, value))}")
        else:
            words.append(f"{flags[0]}={'' if value is False and action.type is bool else value}")
    return [*words, "--", str(args.training_script), *map(str, args.training_script_args)]
