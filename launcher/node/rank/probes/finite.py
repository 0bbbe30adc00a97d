"""The probe behind `not-finite`: it reads the loss and a few weights in each step, and more weights now and then.

A NaN in the loss reaches nearly every weight within the step, so a few are enough. Gradients are not read, since under
a GradScaler they overflow by design. The losses show in which rank it began, before the all-reduce spread it.
"""

from __future__ import annotations

import functools
import itertools
from time import monotonic
from typing import Any, NamedTuple

from .peeks import Pieces
from .scene import Probe, Scene, Slot, Trainee, slots_of

_FEW, _MANY = 64, 16384  # elements of a parameter, in each step and in a scan
_SCANNED = 6  # parameters in a scan. The next scan goes on with the next ones
_BAD_STEPS = 3  # in a row, since a script may notice a NaN and go back to a checkpoint
_BAD_LOSSES = 24  # in a row, while the weights stay finite since each step is skipped
_GPU_PERIOD = 0.025  # seconds. On a GPU a peek costs more, so of steps that are quicker only some are looked at


class _Parameter(NamedTuple):
    """A parameter that has been read."""

    optimizer: int  # its trainee's number
    slot: Slot
    identity: int


class FiniteProbe(Probe):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._told, self._skips_this_step = "", False  # what it has told of, "weights" or "loss", while that lasts
        self._bad_steps_to_tell, self._bad_losses_to_tell = _BAD_STEPS, _BAD_LOSSES
        self._looked_at, self._scanned = 0.0, 0
        self._were_finite: set[int] = set()  # the ids of parameters. One that begins with -inf in it may be a mask
        self._finite_until = 0  # the last step after which the weights were finite
        self._culprit: _Parameter | None = None  # the parameter that is not finite
        self._defect: dict[str, Any] = {}  # what is known of that, as fields of `NotFinite`
        self._bad_steps = self._bad_losses = self._bad_losses_since = 0
        # The first step with a bad loss that the weights have not outlived, its line, and the last good one before it.
        self._loss_bad_at, self._loss_line, self._loss_good_until = 0, "", 0
        self._framework = ""

    def before_a_backward_pass(self, loss: Any) -> None:
        if not self._skips_this_step and loss.numel() == 1:
            scene = self.scene
            self._framework = self._framework if scene.backward_passes > 1 else scene.framework()
            scene.peeker.peek(
                [loss], 1, functools.partial(self._hear_of_a_loss, scene.counter.steps + 1, scene.line_for_later())
            )
        elif self._skips_this_step and monotonic() > self._looked_at + 10 * _GPU_PERIOD:
            self._skips_this_step = False  # the optimizer's turn may never come, if a scaler skips each

    def _hear_of_a_loss(self, step: int, line: str, pieces: Pieces) -> None:
        if not pieces[0]:
            return
        defect = pieces[0].defect()
        if not self._loss_bad_at:
            self._loss_bad_at, self._loss_line = (step, line or self.scene.line()) if defect else (0, "")
            self._loss_good_until = min(self._loss_good_until, step - 1) if defect else step
        if self._told == "loss" and not defect:
            self._bad_losses_to_tell = 4 * self._bad_losses
            self._recover(step)
        self._bad_losses = self._bad_losses + 1 if defect else 0
        self._bad_losses_since = step if self._bad_losses == 1 else self._bad_losses_since
        if self._bad_losses == self._bad_losses_to_tell and not self._culprit:
            self._tell(what="loss", defect=defect, step=self._bad_losses_since, at=line or self.scene.line())

    def after_a_turn(self, optimizer: Any, trainee: Trainee) -> None:
        scene, now = self.scene, monotonic()
        if self._culprit and self._culprit.optimizer == trainee.number:
            hear = functools.partial(self._hear_of_the_culprit, scene.counter.steps)
            scene.peeker.peek([self._culprit.slot.within(optimizer)], _MANY, hear)
        elif not self._skips_this_step:
            if trainee.is_due or not trainee.notes.get(FiniteProbe):
                trainee.notes[FiniteProbe] = slots_of(optimizer, _first_and_last(optimizer))
            self._looked_at = now
            self._peek(optimizer, trainee, trainee.notes[FiniteProbe], _FEW)
        if trainee.is_due and (parameters := [each for group in optimizer.param_groups for each in group["params"]]):
            self._scanned += _SCANNED
            places = {place % len(parameters) for place in range(self._scanned - _SCANNED, self._scanned)}
            trained = [parameters[place] for place in sorted(places) if _is_trained(parameters[place])]
            self._peek(optimizer, trainee, slots_of(optimizer, trained), _MANY)
        self._skips_this_step = scene.peeker.may_wait and now < self._looked_at + _GPU_PERIOD and self._is_quick()

    def _is_quick(self) -> bool:
        counter = self.scene.counter
        return counter.steps > 1 and counter.last_at - counter.first_at < _GPU_PERIOD * (counter.steps - 1)

    def _peek(self, optimizer: Any, trainee: Trainee, slots: list[Slot], elements: int) -> None:
        parameters = [slot.within(optimizer) for slot in slots]
        held = [_Parameter(trainee.number, slot, id(each)) for slot, each in zip(slots, parameters)]
        step, line = self.scene.counter.steps, self.scene.line_for_later()
        self.scene.peeker.peek(parameters, elements, functools.partial(self._hear, step, line, held, elements == _MANY))

    def _hear(self, step: int, line: str, parameters: list[_Parameter], is_a_scan: bool, pieces: Pieces) -> None:
        bad, may_be_a_mask = [], False
        for parameter, piece in zip(parameters, pieces):
            defect, key = piece.defect() if piece else "", parameter.identity
            if defect == "NaN" or (defect and not is_a_scan and key in self._were_finite):
                bad.append((parameter, defect))
            elif defect:
                may_be_a_mask = True
            elif not is_a_scan and len(self._were_finite) < 64:
                self._were_finite.add(key)
        if bad and not self._defect:
            self._culprit, self._bad_steps, line = bad[0][0], 1, line or self.scene.line()
            # A scan finds what the other looks have missed, so it is not known since when that has been there.
            self._defect = {
                "what": "weights",
                "defect": bad[0][1],
                "step": step,
                "at": line,
                "are_many": len(bad) > 1 or not is_a_scan,
            }
            self._defect["finite_until"] = 0 if is_a_scan else self.scene.in_the_run(self._finite_until)
            self._defect["is_exact"] = not is_a_scan and self._finite_until >= step - 1
        elif not (self._defect or is_a_scan):
            self._finite_until = 0 if may_be_a_mask and step == 1 else step
            self._loss_bad_at = self._loss_bad_at if self._loss_bad_at > step else 0

    def _hear_of_the_culprit(self, step: int, pieces: Pieces) -> None:
        self._bad_steps += 1
        if pieces[0] and not pieces[0].defect():
            if self._told == "weights":
                self._bad_steps_to_tell = 4 * self._bad_steps  # since this script takes that long to go back
                self._recover(step)
            self._culprit, self._defect = None, {}
        elif self._bad_steps >= self._bad_steps_to_tell:
            self._tell_of_the_weights()

    def _recover(self, step: int) -> None:
        self._told = ""
        self.scene.tell("not_finite", what="recovery", step=self.scene.in_the_run(step))

    def at_the_end(self) -> None:
        self._tell_of_the_weights()

    def _tell_of_the_weights(self) -> None:
        if self._culprit and not self._told:
            name = self.scene.models.names().get(self._culprit.identity, "")
            self._tell(**self._defect, parameter=name)

    def _tell(self, what: str, step: int, at: str, **fields: object) -> None:
        if not self._told:
            self._told, in_the_run, fields["what"] = what, self.scene.in_the_run, what
            self.scene.tell(
                "not_finite", step=in_the_run(step), at=self._loss_line if 0 < self._loss_bad_at <= step else at,
                loss_bad_at=self._loss_bad_at and in_the_run(self._loss_bad_at), framework=self._framework,
                loss_good_until=self._loss_good_until and in_the_run(self._loss_good_until), **fields,
            )  # fmt: skip


def _is_trained(parameter: Any) -> bool:
    return bool(parameter.requires_grad) and parameter.grad is not None


def _first_and_last(optimizer: Any) -> list[Any]:
    """Return the first and the last parameter that have a gradient, as far as a short search finds any."""
    groups = [group["params"] for group in optimizer.param_groups]
    orders = (itertools.chain(*groups), itertools.chain(*map(reversed, reversed(groups))))
    found = {}
    for order in orders:
        trained = (each for each in itertools.islice(order, 512) if _is_trained(each))
        if (parameter := next(trained, None)) is not None:
            found[id(parameter)] = parameter
    return list(found.values())
