"""The probe behind `same-batches` between ranks: it digests the data of a few early steps, for the controller.

It looks at what the DataLoaders yield, and at what the model is *fed*, which is the first input of a module in the
step. The two differ in a script that has no DataLoader, and in one whose ranks each take a slice of the same batch.
Under torch.compile the calls of modules cannot be seen, and the loss stands in for what is fed.
"""

from __future__ import annotations

from typing import Any

from . import data, traffic
from .models import is_a_shard, ranks_of
from .peeks import Pieces, digest
from .scene import Probe, Scene, Trainee, parameters_of, spread

_STEPS = 8  # from the second on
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
        self.sizes: set[int] = set()  # the elements in each tensor of its batches
        self.is_fed_whole = False


class BatchProbe(Probe):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._steps: list[_Step] = []
        self._is_over = scene.world == 1
        self._ranks: list[int] = []  # those that should each have data of their own
        self._model: Pieces = []  # only without a wrapper: some weights, since only equal models are replicas
        self._traffic: traffic.Traffic | None = None
        self._dataset: Pieces = []
        self._fields: dict[str, object] = {"at": "", "source": "none"}

    @property
    def _step(self) -> _Step | None:
        return self._steps[-1] if self._steps and not self._is_over else None

    def after_a_turn(self, optimizer: Any, trainee: Trainee) -> None:
        if self._is_over or len(self._steps) == self.scene.counter.steps:
            return
        if not self._traffic:
            self._begin(parameters_of(optimizer))
        elif not self._traffic.steps and self._traffic.unread_steps >= 2:
            self._traffic.read()
            self._is_over = self._traffic.sort == traffic.OTHER  # such as sequence parallelism, which shares batches
        if len(self._steps) < _STEPS:
            self._steps.append(_Step())
        elif not self._is_over:
            self._is_over = True
            self._fields.update(framework=self.scene.framework(), has_dropout=self.scene.models.have_dropout())
            self.scene.peeker.peek([], 0, self._tell)

    def _begin(self, parameters: list[Any]) -> None:
        """Find out which ranks are data parallel with this one."""
        models = self.scene.models
        sharding = models.sharding() if models.has_a_group_of_all() else None
        if sharding:
            self._ranks = sharding.ranks
        elif wrappers := models.wrappers():
            self._ranks = ranks_of(wrappers[0][1].process_group)
        elif models.has_a_group_of_all() and not any(map(is_a_shard, parameters)):
            self._ranks = list(range(self.scene.world))
            self.scene.peeker.peek(spread(parameters, 6), 256, self._model.extend)
        self._is_over = len(self._ranks) < 2
        self._traffic = traffic.Traffic(self.scene, [each.numel() for each in parameters], sharding)

    def after_a_batch(self, iterator: Any, batch: object) -> None:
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
        step.sizes.update(each.numel() for each in leaves if scene.peeker.local(each) is not None)
        scene.peeker.peek(leaves, data.ELEMENTS, step.batches.append)

    def wants_calls(self) -> bool:
        return bool(self._step and not self._step.has_fed)

    def before_a_call(self, module: Any, args: tuple[Any, ...]) -> None:
        """Take the inputs of the first module that has no children, by when the model has done its own slicing."""
        if not (step := self._step) or step.has_fed:
            return
        scene = self.scene
        self._fields["at"] = self._fields["at"] or scene.line()
        if not vars(module).get("_modules") and (
            tensors := [each for each in args if scene.peeker.local(each) is not None]
        ):
            step.has_fed = True
            if not any(each.requires_grad for each in tensors):  # or it has been through a layer already
                step.is_fed_whole = tensors[0].numel() == max(step.sizes, default=0)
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
            group=digest([str(self._ranks), *self._model]),
            group_size=len(self._ranks),
            step=self.scene.in_the_run(1),
            batches=_varied(batches, _LEAST_BATCHES),
            fed=_varied([step.fed for step in steps], _LEAST_INPUTS),
            losses=_varied([step.loss for step in steps], _LEAST_INPUTS),
            is_fed_whole=all(step.is_fed_whole for step in steps),
            samples=[digest([*self._dataset, each]) for each in columns if each][:4] if self._dataset else [],
            **self._fields,
        )


def _varied(items: list[Pieces], least: int) -> str:
    """Return one digest of them all, or "" unless that many of them differ."""
    digests = [digest(pieces) for pieces in items if any(pieces)]
    return digest(digests) if len(set(digests)) >= least else ""
