"""The probe behind `same-batches` between ranks: it digests the data of a few steps, for the controller.

Such a *window* opens after the first step, and again when training goes on with another dataset.

It looks at what the DataLoaders yield, and at what the model is *fed*, which is the first input of a module in the
step. The two differ in a script that has no DataLoader, and in one whose ranks each take a slice of the same batch.
Under torch.compile the calls of modules cannot be seen, and the loss stands in for what is fed.
"""

from __future__ import annotations

from typing import Any

from ..torch_adapter import ranks_of
from . import data, traffic
from .models import is_a_shard
from .peeks import Pieces, digest
from .scene import Probe, Scene, Trainee, parameters_of, spread

_STEPS, _WINDOWS = 8, 4  # in a window; and windows in all
_BATCHES_IN_A_STEP = 2
# How many of the steps must have data unlike the others', for this to be no benchmark on a constant batch or a few.
_LEAST_BATCHES, _LEAST_INPUTS = 3, 6


class _Step:
    """The data of one step. The lists of pieces are filled in as the peeks end."""

    def __init__(self) -> None:
        self.batches: list[Pieces] = []
        self.fed: Pieces = []
        self.loss: Pieces = []
        self.fetches, self.has_fed, self.has_a_loss = 0, False, False
        self.sizes: set[tuple[int, ...]] = set()  # of each tensor in its batches
        self.is_fed_whole = False


class BatchProbe(Probe):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._datasets: set[int] = set()  # the ids of those that have been read from
        self._windows_left, self._has_a_new_dataset = _WINDOWS if scene.world > 1 else 0, True
        self._reset()

    def _reset(self) -> None:
        self._steps: list[_Step] = []  # of the window that is open, if one is
        self._ranks: list[int] = []  # those that should each have data of their own
        self._model: Pieces = []  # only without a wrapper: some weights, since only equal models are replicas
        self._traffic: traffic.Traffic | None = None
        self._dataset: Pieces = []
        self._fields: dict[str, object] = {"at": "", "source": "none"}
        self._began, self._is_closed = self.scene.counter.steps, False

    @property
    def _step(self) -> _Step | None:
        return self._steps[-1] if self._steps and not self._is_closed else None

    def after_a_turn(self, optimizer: Any, trainee: Trainee) -> None:
        steps = self.scene.counter.steps
        if not self._steps:
            # A later stage's optimizer may train something that is each rank's own, such as a linear probe.
            if self._has_a_new_dataset and self._windows_left and not trainee.is_a_latecomer:
                self._windows_left, self._has_a_new_dataset = self._windows_left - 1, False
                self._reset()
                self._begin(parameters_of(optimizer))
        elif self._traffic and not self._is_closed and steps >= self._began + len(self._steps):
            if not self._traffic.steps and self._traffic.unread_steps >= 2:
                self._traffic.read()
            if self._traffic.sort == traffic.OTHER:  # such as that of sequence parallelism, which shares batches
                self._steps, self._windows_left = [], 0
            elif len(self._steps) < _STEPS:
                self._steps.append(_Step())
            else:
                self._is_closed = True
                self._fields.update(framework=self.scene.framework(), has_dropout=self.scene.models.have_dropout())
                self.scene.peeker.peek([], 0, self._tell)

    def _begin(self, parameters: list[Any]) -> None:
        """Open a window, if some ranks are data parallel with this one."""
        models = self.scene.models
        sharding = models.sharding() if models.has_a_group_of_all() else None
        if sharding:
            self._ranks = sharding.ranks
        elif wrappers := models.wrappers():
            self._ranks = ranks_of(wrappers[0][1].process_group)
        elif models.has_a_group_of_all() and not any(map(is_a_shard, parameters)):
            self._ranks = list(range(self.scene.world))
            self.scene.peeker.peek(spread(parameters, 6), 256, self._model.extend)
        self._steps = [_Step()] if len(self._ranks) > 1 else []
        self._traffic = traffic.Traffic(self.scene, [each.numel() for each in parameters], sharding)

    def after_a_batch(self, iterator: Any, batch: object) -> None:
        if self._windows_left and id(iterator._dataset) not in self._datasets and len(self._datasets) < 256:
            self._datasets.add(id(iterator._dataset))
            self._has_a_new_dataset |= not self._step
        if not (step := self._step) or step.fetches >= _BATCHES_IN_A_STEP:
            return
        scene, leaves = self.scene, data.leaves(batch)
        if self._fields["source"] == "none":
            is_blind = data.knows_no_ranks(iterator)
            source = "stream" if data.is_a_stream(iterator) else "blind sampler" if is_blind else "own sampler"
            is_weighted = is_blind and type(data.samplers_of(iterator)[-1]).__name__ == "WeightedRandomSampler"
            source = "weighted sampler" if is_weighted else source
            self._fields.update(source=source, at=scene.line_of_the_loader(iterator))
            if is_blind:
                scene.peeker.peek(data.identity_of(iterator._dataset), data.ELEMENTS, self._dataset.extend)
        step.fetches += 1
        step.sizes.update(_size(each) for each in leaves if scene.peeker.local(each) is not None)
        scene.peeker.peek(leaves, data.ELEMENTS, step.batches.append)

    def wants_calls(self) -> bool:
        step = self._step
        return bool(step and not (step.has_a_loss or (step.has_fed and (step.is_fed_whole or not step.sizes))))

    def before_a_call(self, module: Any, args: tuple[Any, ...]) -> None:
        """Look at the inputs of modules that have no children, by when the model has done its own slicing."""
        if not (step := self._step):
            return
        scene = self.scene
        self._fields["at"] = self._fields["at"] or scene.line()
        tensors = (
            [] if vars(module).get("_modules") else [each for each in args if scene.peeker.local(each) is not None]
        )
        is_the_first, step.has_fed = not step.has_fed, step.has_fed or bool(tensors)
        if tensors and not any(each.requires_grad for each in tensors):  # or it has been through a layer already
            # The batch need not come first: a diffusion model begins with its timesteps.
            step.is_fed_whole |= _size(tensors[0]) == max(step.sizes, default=())
            if is_the_first:
                scene.peeker.peek(tensors, data.ELEMENTS, step.fed.extend)

    def before_a_backward_pass(self, loss: Any) -> None:
        if (step := self._step) and not step.has_a_loss:
            step.has_a_loss = True
            self.scene.peeker.peek([loss], 1, step.loss.extend)

    def _tell(self, _: Pieces) -> None:
        steps, self._steps = self._steps, []
        batches = [batch for step in steps for batch in step.batches]
        # With one sampler and one dataset, equal labels show equal samples, however each rank augments them.
        columns = (_varied([[each] for each in column], _LEAST_BATCHES) for column in zip(*batches))
        self.scene.tell(
            "batches",
            group=digest([str(self._ranks), str(self._began), *self._model]),
            group_size=len(self._ranks),
            step=self.scene.in_the_run(self._began),
            batches=_varied(batches, _LEAST_BATCHES),
            fed=_varied([step.fed for step in steps], _LEAST_INPUTS),
            losses=_varied([step.loss for step in steps], _LEAST_INPUTS),
            is_fed_whole=all(step.is_fed_whole for step in steps),
            samples=[digest([*self._dataset, each]) for each in columns if each][:4] if self._dataset else [],
            **self._fields,
        )


def _size(tensor: Any) -> tuple[int, ...]:
    """Return a tensor's elements and rows, which flattening a batch keeps and slicing it does not."""
    return tensor.numel(), *tensor.shape[:1]


def _varied(items: list[Pieces], least: int) -> str:
    """Return one digest of them all, or "" unless that many of them differ."""
    digests = [digest(pieces) for pieces in items if any(pieces)]
    return digest(digests) if len(set(digests)) >= least else ""
