"""The probe behind `replicas-differ`: it digests a few weights and gradients, for the controller to compare.

An optimizer's parameters are split into *parts*: those of each DistributedDataParallel, and the *loose* rest. Shards
are left out. Weights are read before a turn, by when a script that averages them by hand has done so. Gradients are
read after it, since a closure computes them within.
"""

from __future__ import annotations

import functools
import math
from typing import Any

from .. import torch_adapter, variables
from ..torch_adapter import ranks_of
from . import traffic
from .models import Wrapper, is_a_shard
from .peeks import Piece, Pieces, digest
from .scene import Probe, Scene, Slot, Trainee, parameters_of, slots_of, spread

_PICKS, _ELEMENTS = 6, 256  # parameters of a part, and elements of each
# The steps for which traffic is followed. Local SGD commonly averages every 500 steps or sooner, and then has no DDP
# that averages gradients.
_STEPS_OF_TRAFFIC, _STEPS_BESIDE_A_WRAPPER = 600, 16


class _Part:
    """Some parameters of one optimizer. `role` is as in `Weights`, of wire/observations.py."""

    def __init__(
        self, role: str, wrapper: Wrapper | None, ranks: list[int], parameters: list[Any], names: dict[int, str]
    ) -> None:
        self.role, self.wrapper, self.ranks = role, wrapper, ranks
        self.sizes = [each.numel() for each in parameters]
        picks = spread(parameters, _PICKS)
        self.ids, self.names = [*map(id, picks)], [names.get(id(each), "") for each in picks]
        self.slots: list[Slot] = []  # of those picks
        self.framework = self.key = ""
        self.weights: Pieces = []  # filled in once the peek is over


class ReplicaProbe(Probe):
    def __init__(self, scene: Scene) -> None:
        super().__init__(scene)
        self._parts: list[_Part] = []  # of the turn under way, if that is due
        self._identities: dict[int, str] = {}  # by an optimizer's number, a name that is the same in all ranks
        self._layouts: list[str] = []  # of the optimizers so far
        self._awaited: list[Wrapper] = []  # those whose model has not been called since the look before
        self._bypassed: dict[Wrapper, str] = {}  # the line that has last called each one's model past it, or ""
        self._lines: dict[Wrapper, str] = {}  # and the line that has last called it at all
        self._traffic: traffic.Traffic | None = None
        self._follows_traffic = False

    def before_a_turn(self, optimizer: Any, trainee: Trainee) -> None:
        self._parts = []
        if trainee.is_due and not trainee.by_deepspeed and self.scene.world > 1:
            parameters = parameters_of(optimizer)
            if trainee.number not in self._identities:
                layout = digest([str([tuple(each.shape) for each in parameters])])
                self._identities[trainee.number] = f"{layout}.{self._layouts.count(layout)}"
                self._layouts.append(layout)
            # Splitting takes a while, so it is done again only if something that it goes by has changed.
            models, sort = self.scene.models, self._traffic and self._traffic.sort
            wrappers = [(wrapper, ddp._join_config.enable) for wrapper, ddp in models.wrappers()]
            state = [*map(id, parameters)], wrappers, models.has_a_group_of_all(), sort
            if trainee.notes.get(ReplicaProbe, [None])[0] != state:
                parts = self._split([each for each in parameters if self._is_a_replica(each)], trainee)
                by_id = {id(each): each for each in parameters}
                for part in parts:
                    part.slots = slots_of(optimizer, [by_id[key] for key in part.ids])
                trainee.notes[ReplicaProbe] = state, parts
            self._parts = trainee.notes[ReplicaProbe][1]
            for part in self._parts:
                part.weights = []
                self.scene.peeker.peek([slot.within(optimizer) for slot in part.slots], _ELEMENTS, part.weights.extend)

    def _is_a_replica(self, tensor: Any) -> bool:
        """A tensor that is no Parameter is rather an input that is being optimized, such as an adversarial one."""
        return variables.is_a(tensor, self.scene.torch.nn.Parameter) and not is_a_shard(tensor)

    def _split(self, loose: list[Any], trainee: Trainee) -> list[_Part]:
        scene, parts = self.scene, []
        everyone, wrappers = list(range(scene.world)), scene.models.wrappers()
        if not scene.models.has_a_group_of_all():
            is_alone = loose and torch_adapter.never_had_peers()
            return [_Part("alone", None, everyone, loose, scene.models.names())] if is_alone else []
        for wrapper, ddp in wrappers:
            wrapper.survey(ddp)
            inside = [each for each in loose if id(each) in wrapper.names and id(each) not in wrapper.exempt]
            loose = [each for each in loose if id(each) not in wrapper.names]
            averaged = [each for each in inside if id(each) in wrapper.averaged]
            late = [each for each in inside if id(each) not in wrapper.averaged]
            for role, parameters in (("wrapped", averaged), ("late", late)):
                # Under Join the ranks take different numbers of steps, so their looks do not line up.
                if parameters and len(ranks := ranks_of(ddp.process_group)) > 1 and not ddp._join_config.enable:
                    parts.append(_Part(role, wrapper, ranks, parameters, wrapper.names))
        # Where data parallelism spans only some of the ranks, it is not known which of them share the loose parameters.
        sharding = scene.models.sharding() if loose else None
        spans = [ranks_of(ddp.process_group) for _, ddp in wrappers] + ([sharding.ranks] if sharding else [])
        # Beside a wrapped model, what is first trained later on is rather each rank's own, such as a linear probe.
        is_by_design = (self._traffic and self._traffic.sort == traffic.OTHER) or (spans and trainee.is_a_latecomer)
        if loose and not is_by_design and all(len(ranks) == scene.world for ranks in spans):
            parts.append(_Part("outside" if spans else "bare", None, everyone, loose, scene.models.names()))
        return parts

    def after_a_turn(self, optimizer: Any, trainee: Trainee) -> None:
        parts, self._parts, scene = self._parts, [], self.scene
        for place, part in enumerate(parts):
            wrapper, called = part.wrapper, self._how_called(part.wrapper) if part.role == "wrapped" else ""
            if not part.key:
                part.key = f"{self._identities[trainee.number]} {place} {part.role} {digest([str(part.ranks)])}"
                part.framework = scene.framework()
            fields = {
                "part": part.key,
                "role": part.role,
                "group_size": len(part.ranks),
                "turn": trainee.turn,
                "step": scene.in_the_run(scene.counter.steps),
                "backward_passes": scene.backward_passes,
                "settings": _settings(optimizer),
                "called": called,
                "at": (self._lines.get(wrapper) if wrapper and called else "") or scene.line(),
                "wrapped_at": wrapper.at if wrapper else scene.models.wrapped_at * (part.role == "bare"),
                "framework": part.framework,
            }
            tell = functools.partial(self._tell, fields, part.names, part.weights)
            scene.peeker.peek([getattr(slot.within(optimizer), "grad", None) for slot in part.slots], _ELEMENTS, tell)
            if not self._traffic and part.role != "alone" and called not in ("through", "hooked"):
                sizes = [each for one in parts for each in one.sizes if one is part or not one.wrapper]
                self._traffic = traffic.Traffic(scene, sizes, scene.models.sharding())
                self._follows_traffic = True
        if parts:
            self._awaited = [part.wrapper for part in parts if part.wrapper and part.role == "wrapped"]
        if trainee.is_due and self._follows_traffic and self._traffic:
            self._follow(self._traffic, is_last=False)

    def _how_called(self, wrapper: Any) -> str:
        """Say how a wrapper's model was called for this turn, as `Weights.called` does."""
        ddp = wrapper.ddp()
        if ddp is None:
            return "past"
        if ddp._comm_hooks:
            return "hooked"
        if self._bypassed.get(wrapper):
            return "past"
        # DDP clears this flag in a forward pass whose gradients it is not going to average.
        if not ddp.require_forward_param_sync:
            return "unsynced"
        return "through" if ddp._lazy_init_ran or wrapper in self._lines else "never"

    def _tell(self, fields: dict[str, object], names: list[str], weights: Pieces, gradients: Pieces) -> None:
        if weights:
            picks = [_pick(*each) for each in zip(names, weights, gradients)]
            self.scene.tell("weights", picks=picks, **fields)

    def wants_calls(self) -> bool:
        return bool(self._awaited)

    def before_a_call(self, module: Any, args: tuple[object, ...]) -> None:
        for wrapper in [each for each in self._awaited if id(module) in each.modules or module is each.ddp()]:
            self._awaited.remove(wrapper)
            ddp: Any = wrapper.ddp()  # None if the script has dropped it
            self._lines[wrapper] = line = self.scene.line()
            self._bypassed[wrapper] = (
                "" if ddp is not None and (module is ddp or type(ddp)._active_ddp_module is ddp) else line
            )

    def _follow(self, followed: traffic.Traffic, is_last: bool) -> None:
        """Read the traffic each time that the steps have doubled, until there is some or enough steps are known."""
        enough = _STEPS_BESIDE_A_WRAPPER if followed.has_buckets else _STEPS_OF_TRAFFIC
        is_due = followed.unread_steps >= min(max(followed.steps, 3), enough - followed.steps)
        if is_last or is_due or followed.is_about_to_be_overwritten:
            followed.read()
            is_enough = followed.steps >= (_STEPS_BESIDE_A_WRAPPER if followed.has_buckets else _STEPS_OF_TRAFFIC)
            self._follows_traffic = followed.sort == traffic.NOTHING and not is_enough
            self.scene.tell(
                "traffic", sort=followed.sort, steps=followed.steps, is_in_each_step=followed.averages_in_each_step,
                is_settled=is_enough or followed.sort != traffic.NOTHING, is_last=is_last,
            )  # fmt: skip

    def at_the_end(self) -> None:
        if self._follows_traffic and self._traffic:
            self._follow(self._traffic, is_last=True)


def _pick(name: str, weights: Piece | None, gradient: Piece | None) -> dict[str, object]:
    """Return the fields of a `Pick`. Gradients that are all 0 are equal whether they were averaged or not."""
    numbers = weights.numbers() if weights else ()
    length = math.hypot(*numbers)
    is_usable = bool(numbers) and math.isfinite(length)
    return {
        "name": name,
        "weights": digest([weights]) if is_usable else "",
        "mix": sum(numbers[::2]) - sum(numbers[1::2]) if is_usable else 0.0,
        "length": length if is_usable else 0.0,
        "gradient": digest([gradient]) if gradient and gradient.data.strip(b"\0\x80") else "",
    }


def _settings(optimizer: Any) -> str:
    """Describe the plain numbers in an optimizer's first few groups, as in "lr=0.01 weight_decay=0"."""
    groups = optimizer.param_groups[:4]
    found = (f"{name}={value:.6g}" for group in groups for name, value in group.items() if isinstance(value, float))
    return " ".join(dict.fromkeys(found))
