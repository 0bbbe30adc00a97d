"""What all probes share: the count of steps, the script's models, a way to read tensors, and a way to tell."""

from __future__ import annotations

import os
import sys
from typing import Any, Callable, NamedTuple, Sequence, TypeVar

from .. import places, variables
from ..landmarks import Landmarks
from ..steps import StepCounter
from .models import Models
from .peeks import Peeker

T = TypeVar("T")
# By a part of its files' paths. One that builds on another comes first.
_FRAMEWORKS = {
    "/transformers/trainer": "trainer",
    "lightning/pytorch/": "lightning",
    "/pytorch_lightning/": "lightning",
    "lightning/fabric/": "fabric",
    "/lightning_fabric/": "fabric",
    "/accelerate/": "accelerate",
    "/deepspeed/": "deepspeed",
}


class Trainee:
    """One of the script's optimizers, as the probes know it. A *turn* is one call of its `step`.

    `number` counts the optimizers in the order of their first turns. `turn` is the one under way or just over, from 1.
    """

    def __init__(self, number: int, by_deepspeed: bool, steps_before: int) -> None:
        self.number, self.by_deepspeed, self.turn = number, by_deepspeed, 1
        self.is_a_latecomer = steps_before > 8  # it is another stage's, fold's or trial's
        # By the class of a probe, what it keeps for as long as the optimizer lives. It holds no tensor: see `Slot`.
        self.notes: dict[type, Any] = {}

    @property
    def is_due(self) -> bool:
        """Tell whether this turn gets a closer look. That goes by the count alone, so that all ranks look at once."""
        turn = self.turn
        return turn <= 4 or turn % (4 if turn < 32 else 8 if turn < 128 else 16 if turn < 512 else 64) == 0


class Slot(NamedTuple):
    """Where an optimizer has a parameter.

    The probes keep these, and not tensors. A reference would keep a tensor's memory, and even a weak one makes
    `torch.utils.swap_tensors` raise, by which torch moves a sharded model.
    """

    group: int
    place: int

    def within(self, optimizer: Any) -> Any:
        """Return the parameter, or None if the optimizer no longer has so many."""
        groups = optimizer.param_groups
        parameters = groups[self.group]["params"] if self.group < len(groups) else ()
        return parameters[self.place] if self.place < len(parameters) else None


def slots_of(optimizer: Any, parameters: Sequence[Any]) -> list[Slot]:
    wanted, groups = set(map(id, parameters)), enumerate(group["params"] for group in optimizer.param_groups)
    found = {id(each): Slot(n, place) for n, group in groups for place, each in enumerate(group) if id(each) in wanted}
    return [found[id(each)] for each in parameters]


class Probe:
    """The base class of probes. Each has those of these methods that it needs, and `attaching.py` calls them."""

    def __init__(self, scene: Scene) -> None:
        self.scene = scene

    def before_a_turn(self, optimizer: Any, trainee: Trainee) -> None: ...

    def after_a_turn(self, optimizer: Any, trainee: Trainee) -> None: ...

    def before_a_backward_pass(self, loss: Any) -> None: ...

    def before_a_batch(self) -> None: ...

    def after_any_batch(self, iterator: Any) -> None: ...

    def after_a_batch(self, iterator: Any, batch: object) -> None:
        """Hear of a batch that a DataLoader's iterator has yielded, unless that was under `no_grad`."""

    def wants_calls(self) -> bool:
        """Tell whether `before_a_call` is wanted. It is asked after each turn, and after each such call."""
        return False

    def before_a_call(self, module: Any, args: tuple[object, ...]) -> None:
        """Hear that a module is called, unless that is under `no_grad`, or the script uses torch.compile."""

    def before_a_save(self) -> None:
        """Hear that torch.save is about to write."""

    def before_a_profiler_starts(self, profiler: Any) -> None: ...

    def at_the_end(self) -> None: ...


class Scene:
    """The rank, as the probes see it. `tell` takes an observation's sort, and its fields by name."""

    def __init__(self, torch: Any, counter: StepCounter, landmarks: Landmarks, tell: Callable[..., None]) -> None:
        self.torch, self.counter, self.landmarks, self.tell = torch, counter, landmarks, tell
        self.rank, self.world = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        self.peeker, self.models = Peeker(torch), Models(self.world)
        self.backward_passes = 0
        self.first_epoch: float | None = None  # the share of it that is done, while its length is known and it lasts
        self._places = places.Places()
        self._loader_lines: dict[int, str] = {}  # by the id of a dataset, or of a batch sampler

    def in_the_run(self, step: int) -> int:
        """Return the number that a step of this process has in the whole run, which may have been resumed."""
        return step + (self.counter.resumed_at or 0)

    def line(self) -> str:
        """Describe the line of the user's own code that the script is at."""
        return self._places.line(sys._getframe())

    def line_for_later(self) -> str:
        """Return `line` for the callback of a peek, or "" if that runs at once and can ask for itself."""
        return self.line() if self.peeker.may_wait else ""

    def framework(self) -> str:
        """Name the framework that the script is in or, failing that, has set up. Return "" for plain torch."""
        files, frame = set(), sys._getframe().f_back
        while frame:
            files.add(frame.f_code.co_filename)
            frame = frame.f_back
        found = (name for part, name in _FRAMEWORKS.items() if any(part in file for file in files))
        state = getattr(sys.modules.get("accelerate.state"), "AcceleratorState", None)
        return next(found, "accelerate" if getattr(state, "_shared_state", None) else "")

    def note_a_loader(self, loader: Any) -> None:
        """Note the line that makes a DataLoader. A framework may make it anew, and the user's own line then stays."""
        frame = sys._getframe().f_back
        while frame and not frame.f_code.co_filename.endswith("/dataloader.py"):
            frame = frame.f_back
        is_the_users = bool(frame and frame.f_back and places.is_users(frame.f_back.f_code.co_filename))
        if len(self._loader_lines) > 256:
            self._loader_lines.clear()
        for name in ("dataset", "batch_sampler") if is_the_users else ("dataset",):
            part = variables.attributes(loader).get(name)
            if part is not None and (is_the_users or id(part) not in self._loader_lines):
                self._loader_lines[id(part)] = self.line()

    def line_of_the_loader(self, iterator: Any) -> str:
        lines = self._loader_lines
        return lines.get(id(iterator._index_sampler)) or lines.get(id(iterator._dataset)) or self.line()


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"] if each.requires_grad]


def spread(items: Sequence[T], count: int) -> list[T]:
    """Pick up to that many items at even distances, with the first and the last among them."""
    if len(items) <= count:
        return list(items)
    return [items[place * (len(items) - 1) // (count - 1)] for place in range(count)]
