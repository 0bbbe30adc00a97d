"""The probe behind `not-resumed`: rank 0 tells a few of its weights, by which a later attempt's start can be placed."""

from __future__ import annotations

import functools
import math
from typing import Any

from .peeks import Pieces
from .scene import Probe, Trainee, parameters_of, slots_of, spread

_PICKS, _ELEMENTS = 3, 32


class MarkProbe(Probe):
    def before_a_turn(self, optimizer: Any, trainee: Trainee) -> None:
        scene = self.scene
        if not scene.rank and trainee.is_a_latecomer and trainee.turn == 1:
            scene.tell("mark", is_a_new_stage=True)
        if scene.rank or trainee.number or not trainee.is_due:
            return
        if trainee.turn == 1:
            trainee.notes[MarkProbe] = slots_of(optimizer, _picks(optimizer))
        picks = [slot.within(optimizer) for slot in trainee.notes[MarkProbe]]
        is_fresh = trainee.turn == 1 and (
            not any(optimizer.state.values()) or scene.counter.steps_behind(optimizer, False) == 0
        )
        fields: dict[str, object] = {"turn": trainee.turn, "is_fresh": is_fresh}
        fields.update({"at": scene.line(), "framework": scene.framework()} if trainee.turn == 1 else {})
        scene.peeker.peek(picks, _ELEMENTS, functools.partial(self._tell, fields))

    def _tell(self, fields: dict[str, object], pieces: Pieces) -> None:
        values = [[float(f"{number:.6g}") for number in piece.numbers()] for piece in pieces if piece]
        if any(values) and all(math.isfinite(number) for numbers in values for number in numbers):
            self.scene.tell("mark", values=values, **fields)


def _picks(optimizer: Any) -> list[Any]:
    parameters = parameters_of(optimizer)
    matrices = [each for each in parameters if each.ndim > 1]  # biases and scales start as constants
    return spread(matrices or parameters, _PICKS)
