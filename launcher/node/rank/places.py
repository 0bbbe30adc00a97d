"""Reading from a rank's stack at which line it is, and what its innermost frame does.

The watcher (watcher.py) asks many times a second, inside the rank. It needs to tell a rank that is busy with work of
its own from one that waits for the others, since a slow rank is the one that never waits.
"""

from __future__ import annotations

from ..location import NODE_FOLDER
from .native_calls import PYTHON, native_call

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Sequence

# What a rank is doing, by its innermost frame. BACKWARD is apart because DDP may wait for other ranks in a backward
# pass, and only the kernel can tell whether it does: see thread_state.py.
WAITING, BACKWARD, ON_THE_CPU, COMPUTING, READING_A_RESULT = range(5)
# torch's files in which a rank waits for others, and then the packages and the native calls that use no GPU.
_COLLECTIVES = ("distributed_c10d.py", "_functional_collectives.py", "c10d_logger.py", "nn/parallel/distributed.py")
_OFF_THE_GPU = ("/torch/utils/data/", "/numpy/", "/PIL/", "/datasets/", "/pyarrow/", "/tokenization_utils")
_CPU_CALLS = (PYTHON, "sleep", "read", "readline", "readinto", "write", "open", "recv", "stat", "fsync", "collect")
# The native calls that wait for the GPU, if they are given one of its tensors.
READS_A_RESULT = (
    "item", "cpu", "cuda", "tolist", "numpy", "float", "int", "bool", "to", "synchronize", "_cuda_synchronize",
)  # fmt: skip
# The functions of torch.distributed that make a group, and the native calls in which NCCL then connects its ranks.
_MAKES_A_GROUP = ("init_process_group", "new_group", "split_group")
_CONNECTS = ("eager_connect_single_device", "perform_nocolor_split", "split_group")
# Frameworks that run the training loop themselves, so that the user's innermost line may be just `trainer.train()`.
_LOOPS = (
    "/transformers/trainer", "lightning/pytorch/trainer/", "/pytorch_lightning/trainer/", "lightning/pytorch/loops/",
    "/pytorch_lightning/loops/", "/trl/trainer/", "/ignite/engine/", "/mmengine/runner/", "/composer/trainer/",
    "/fastai/learner", "/ultralytics/engine/", "/speechbrain/core", "/megatron/training/", "/torchtitan/train",
)  # fmt: skip
# Functions that only pass a call on, as a decorator's do.
_GO_BETWEENS = (
    "wrapper", "_wrapper", "wrapped", "wrapped_fn", "wrapped_func", "wrap_func", "inner", "_fn", "decorate_context",
    "decorate_autocast", "_call_impl", "_wrapped_call_impl", "_run_ddp_forward", "_use_grad", "recursively_apply",
)  # fmt: skip
_CACHE_SIZE = 4096


def is_users(file: str) -> bool:
    """Tell whether a file is the user's own, and not Python's, an installed package's or ours."""
    return not ("-packages/" in file or _is_pythons(file) or file.startswith(NODE_FOLDER))


def _is_pythons(file: str) -> bool:
    return file.startswith("<") or (("/lib/python" in file or "/lib64/python" in file) and "-packages/" not in file)


def is_plumbing(file: str, function: str) -> bool:
    """Tell whether a frame says nothing: it is ours, it starts or imports a module, or it only passes a call on."""
    is_pythons_own = file.startswith("<frozen") or (_is_pythons(file) and file.endswith(("/runpy.py", "contextlib.py")))
    return is_pythons_own or file.startswith(NODE_FOLDER) or (function in _GO_BETWEENS and not is_users(file))


def most_telling(frames: Sequence[tuple[str, str]], users: int) -> int:
    """Return the index of the frame that best says where a rank is. Each is a file and a function, outermost first.

    That is the user's innermost one, whose index is `users`, or -1 without any. But where that only starts a
    framework's loop, it is the innermost frame of a library other than torch, such as the model's `forward`.
    """
    below = range(len(frames) - 1, users, -1)
    if users >= 0 and not any(loop in frames[index][0] for index in below for loop in _LOOPS):
        return users
    for index in below:
        file, function = frames[index]
        if not ("/torch/" in file or _is_pythons(file) or is_plumbing(file, function)):
            return index
    return len(frames) - 1


def describe(file: str, line: int | None, function: str) -> str:
    name = file.rpartition("-packages/" if "-packages/" in file else "/")[2]
    return f"{name}:{line} in {function}" if line else f"{name} in {function}"


class Places:
    """Tells from a frame at which line a rank is and what it is doing, and caches the answers."""

    def __init__(self) -> None:
        self._is_users_file: dict[str, bool] = {}
        self._doing: dict[tuple[str, int, int], int] = {}

    def line(self, innermost: FrameType) -> str:
        """Describe the innermost line of the user's own code, or if there is none, the innermost line of all."""
        frame: FrameType | None = innermost
        while frame:
            file = frame.f_code.co_filename
            if file not in self._is_users_file:
                _make_room(self._is_users_file)
                self._is_users_file[file] = is_users(file)
            if self._is_users_file[file]:
                break
            frame = frame.f_back
        frame = frame or innermost
        return describe(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)

    def doing(self, frame: FrameType) -> int:
        """Return WAITING, BACKWARD, ON_THE_CPU, READING_A_RESULT, or COMPUTING, which may be on a GPU."""
        key = frame.f_code.co_filename, frame.f_code.co_firstlineno, frame.f_lasti
        if key not in self._doing:
            _make_room(self._doing)
            self._doing[key] = _doing(frame)
        return self._doing[key]


def joining(innermost: FrameType) -> str:
    """Return "meeting" or "connecting" if the rank is making a process group, as for a `Sample`, or else ""."""
    frame: FrameType | None = innermost
    while frame and not is_users(frame.f_code.co_filename):
        if frame.f_code.co_name in _MAKES_A_GROUP and frame.f_code.co_filename.endswith("distributed_c10d.py"):
            return "connecting" if native_call(innermost) in _CONNECTS else "meeting"
        frame = frame.f_back
    return ""


def _make_room(known: dict[str, bool] | dict[tuple[str, int, int], int]) -> None:
    if len(known) > _CACHE_SIZE:
        known.clear()


def _doing(frame: FrameType) -> int:
    file, function = frame.f_code.co_filename, frame.f_code.co_name
    if "/torch/" in file and file.endswith(_COLLECTIVES):
        return WAITING
    if "/torch/autograd/" in file and "backward" in function:
        return BACKWARD
    if _is_pythons(file) or any(part in file for part in _OFF_THE_GPU):
        return ON_THE_CPU
    call = native_call(frame)
    if call == "wait":
        return WAITING
    if call in READS_A_RESULT:
        return READING_A_RESULT
    return ON_THE_CPU if call in _CPU_CALLS and "/torch/" not in file else COMPUTING
