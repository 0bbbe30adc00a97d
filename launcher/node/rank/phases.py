"""Telling from a rank's stack which *phase* of training it is in: data, compute, communication, checkpoint or other.

Some functions *mark* all that happens below them, as a DataLoader's do. The outermost mark of data or of a checkpoint
decides. Without one, the innermost frame does. A function's name alone is a weaker mark, which counts only where no
model is being run.
"""

from __future__ import annotations

from . import places

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import CodeType, FrameType
    from typing import Tuple

    _Where = Tuple[str, str]  # a function's file and name

DATA, COMPUTE, COMMUNICATION, CHECKPOINT, OTHER = PHASES = "data", "compute", "communication", "checkpoint", "other"
# The further marks: a model is being run; by its name, a function loads data, or saves; a module is being imported.
_MODEL, _SAYS_DATA, _SAYS_SAVING, _IMPORT = "model", "says data", "says saving", "import"
_BY_NAME = _SAYS_DATA, _SAYS_SAVING
_LOADERS = (
    "/torch/utils/data/", "/torchdata/", "/accelerate/data_loader", "/loops/fetchers.py", "/runtime/dataloader.py",
    "/datasets/iterable_dataset", "/datasets/arrow_dataset", "/webdataset/", "/nvidia/dali/", "/litdata/", "/ffcv/",
    "/streaming/base/", "/ray/data/",
)  # fmt: skip
_FETCHING_VERBS = {"get", "load", "next", "fetch", "read", "make", "sample", "prepare"}
_FETCHED = {"batch", "batches", "data", "minibatch", "shard"}
_SAVING_VERBS = {"save", "dump", "write", "store", "upload", "persist", "rotate", "remove"}
_SAVED = {"checkpoint", "checkpoints", "ckpt", "snapshot", "model", "weights", "state", "pretrained"}
_FILLERS = {"on", "maybe", "do"}
_IS_A_GENERATOR = 0x20  # inspect.CO_GENERATOR
_MOST_FRAMES, _OUTER_FRAMES = 40, 24  # of a stack that is kept, and how many of those are its outermost
_MOST_FUNCTIONS, _MOST_SIGHTINGS = 8192, 2048  # that are cached


class Function:
    """What is known of one function, from its code alone."""

    __slots__ = ("is_plumbing", "is_users", "label", "mark", "where")

    def __init__(self, code: CodeType) -> None:
        file, name = self.where = code.co_filename, code.co_name
        self.is_users, self.is_plumbing = places.is_users(file), places.is_plumbing(file, name)
        self.label = _one_field(places.describe(file, None, name))
        self.mark = _mark_of_a_library(file, name) or _mark_by_name(code, self.is_users)


class Sighting:
    """Where one glance has found a thread. `stack` has its frames, outermost first, with semicolons between them."""

    __slots__ = ("at", "doing", "is_importing", "phase", "runs_torch", "stack")

    def __init__(self, phase: str, doing: int, at: str, stack: str) -> None:
        self.phase, self.doing, self.at, self.stack = phase, doing, at, stack
        self.is_importing = self.runs_torch = False  # the second says that it is within a model or an optimizer


class StackReader:
    """Makes sightings of one thread's frames. It keeps names alone, and so keeps no frame or code alive."""

    def __init__(self) -> None:
        self.places = places.Places()
        self._functions: dict[tuple[str, str, int], Function] = {}
        self._sightings: dict[int, Sighting] = {}  # by a hash of each frame's code and instruction

    def read(
        self, innermost: FrameType, loop: frozenset[_Where] = frozenset(), saver: _Where | None = None, below: str = ""
    ) -> Sighting:
        """Sight a thread. With `below`, the stack begins below the function of that name.

        The functions of the training `loop` are not judged by their names. `saver` is known to write a checkpoint.
        """
        frame: FrameType | None = innermost
        parts: list[object] = [loop, saver, innermost.f_code.co_name]
        while frame:
            parts += id(frame.f_code), frame.f_lasti
            frame = frame.f_back
        if (key := hash(tuple(parts))) not in self._sightings:
            if len(self._sightings) > _MOST_SIGHTINGS:
                self._sightings.clear()
            self._sightings[key] = self._sight(innermost, loop, saver, below)
        return self._sightings[key]

    def _sight(self, innermost: FrameType, loop: frozenset[_Where], saver: _Where | None, below: str) -> Sighting:
        functions, frames = self._walk(innermost, below)
        doing = self.places.doing(innermost)
        users = next((index for index in range(len(functions) - 1, -1, -1) if functions[index].is_users), -1)
        telling = places.most_telling([each.where for each in functions], users)
        at, labels = "", []
        for index, function in enumerate(functions):
            if function.is_users or index == telling:
                line = _one_field(places.describe(function.where[0], frames[index].f_lineno, function.where[1]))
                at = line if index == telling else at
                labels.append(line)
            elif not function.is_plumbing:
                labels.append(function.label)
        if len(labels) > _MOST_FRAMES:
            labels[_OUTER_FRAMES : _OUTER_FRAMES - _MOST_FRAMES + 1] = ["..."]
        marks = [_SAYS_SAVING if each.where == saver else each.mark for each in functions]
        marks = ["" if each.where in loop and mark in _BY_NAME else mark for each, mark in zip(functions, marks)]
        if users >= 0 and functions[users + 1 :] and _takes_from_a_queue(*functions[users + 1].where):
            marks[users + 1] = _SAYS_DATA  # as from a thread that reads ahead
        seen = Sighting(_phase(marks, doing), doing, at, ";".join(labels))
        seen.is_importing, seen.runs_torch = _IMPORT in marks[users + 1 :], _MODEL in marks or COMPUTE in marks
        return seen

    def _walk(self, innermost: FrameType, below: str) -> tuple[list[Function], list[FrameType]]:
        """List the functions of a stack and their frames, outermost first."""
        if len(known := self._functions) > _MOST_FUNCTIONS:
            known.clear()
        functions, frames, frame = [], [], innermost
        while True:
            code = frame.f_code
            key = code.co_filename, code.co_name, code.co_firstlineno
            functions.append(known.get(key) or known.setdefault(key, Function(code)))
            frames.append(frame)
            if (caller := frame.f_back) is None or (below and caller.f_code.co_name == below):
                return functions[::-1], frames[::-1]
            frame = caller


def _phase(marks: list[str], doing: int) -> str:
    decisive = next((mark for mark in marks if mark in (DATA, CHECKPOINT, COMMUNICATION, OTHER)), "")
    by_name = "" if _MODEL in marks else next((mark for mark in marks if mark in _BY_NAME), "")
    if by_name and decisive not in (DATA, CHECKPOINT):
        return DATA if by_name == _SAYS_DATA else CHECKPOINT
    if decisive:
        return decisive
    if doing == places.WAITING:
        return COMMUNICATION
    return COMPUTE if doing != places.ON_THE_CPU or _MODEL in marks or COMPUTE in marks else OTHER


def _takes_from_a_queue(file: str, function: str) -> bool:
    return function == "get" and file.endswith(("/queue.py", "/multiprocessing/queues.py"))


def _mark_of_a_library(file: str, function: str) -> str:
    if file.startswith("<frozen importlib"):
        return _IMPORT
    if "-packages/" in file and any(part in file for part in _LOADERS):
        return DATA
    if "/safetensors/" in file and function.startswith("save"):
        return CHECKPOINT
    if "/torch/" not in file:
        return ""
    if "/distributed/checkpoint/" in file or (file.endswith("/serialization.py") and function == "save"):
        return CHECKPOINT
    if file.endswith("/distributed_c10d.py"):
        return COMMUNICATION
    # Pickling a tensor calls torch.save, and is no checkpoint.
    if file.endswith("/_dynamo/convert_frame.py") or (file.endswith("/storage.py") and function == "__reduce__"):
        return OTHER
    if function in ("_call_impl", "_engine_run_backward", "backward"):
        return _MODEL
    return COMPUTE if "/torch/optim/" in file or "/torch/nn/" in file or "/torch/amp/" in file else ""


def _mark_by_name(code: CodeType, is_users: bool) -> str:
    words = set(code.co_name.lower().split("_")) - {""}
    if (words & _SAVING_VERBS and words & _SAVED) or (is_users and words - _FILLERS in ({"save"}, {"checkpoint"})):
        return _SAYS_SAVING
    if not is_users:
        return ""
    is_a_source = code.co_name in ("__next__", "__iter__") or (code.co_flags & _IS_A_GENERATOR and words & _FETCHED)
    return _SAYS_DATA if is_a_source or (words & _FETCHING_VERBS and words & _FETCHED) else ""


def _one_field(text: str) -> str:
    """Keep a name from breaking up the stack or the line that it becomes part of, and make it fit for UTF-8."""
    return " ".join(text.replace(";", ",").split())[-160:].encode(errors="backslashreplace").decode()
