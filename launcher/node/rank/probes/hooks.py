"""Ways to hear of calls into torch, which leave no frame of ours in the script's stacks and tracebacks.

A wrapper function would stand between the script and torch for as long as the call lasts, and would shift the line that
a warning names. These descriptors run our code just before or just after the call instead.
"""

from __future__ import annotations

from itertools import repeat
from typing import Any, Callable


def hide_from_the_compiler(torch: Any, function: Callable[..., object]) -> None:
    """Keep torch.compile from taking over a function of ours, and all that it calls. This raises before torch 2.7.

    Between two of its graphs, torch.compile tries to compile each function that is called. `torch.compiler.disable`
    would import torch._dynamo, which takes seconds, so this does what `skip_code` of torch/_dynamo/eval_frame.py does.
    """
    native = torch._C._dynamo.eval_frame
    skip = native._FrameAction.SKIP
    native.set_code_exec_strategy(function.__code__, native._FrameExecStrategy(skip, skip))


class BeforeEachCall:
    """Stands in for a method, and calls `note` with an object whenever the method is looked up on that."""

    def __init__(self, plain: Any, note: Callable[[Any], object]) -> None:
        self._plain, self._note = plain, note

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is not None:
            self._note(instance)
        return self._plain.__get__(instance, owner)


class AfterEachCall:
    """Stands in for a method without arguments, and calls `note` with the object and the result of each call.

    `announce` is called whenever the method is looked up on an object.
    """

    def __init__(self, plain: Any, announce: Callable[[], object], note: Callable[[Any, Any], object]) -> None:
        self._plain, self._announce, self._note = plain, announce, note

    def pass_on(self, instance: object, result: object) -> object:
        self._note(instance, result)
        return result

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        if instance is None:
            return self._plain
        self._announce()
        # `map` is native code, so it has no frame. It lets any exception through, StopIteration too.
        return map(self.pass_on, repeat(instance), map(self._plain, repeat(instance))).__next__
