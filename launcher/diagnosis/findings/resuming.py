"""The finding `not-resumed`, for training that begins at its first step again after a restart or a requeue.

It goes by a few of the weights, since a script may restore those without its optimizer or its count of steps. A script
that seeds its model begins again with the very weights that it first had. One that does not begins with weights that
are unrelated to all that it had before.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...archive.record import Trail
from ...node.wire.observations import Mark
from ...results import Finding
from .. import kinds

_LEAST_STEPS = 10  # an attempt that got less far has had no reason to save
_UNRELATED = 0.35  # the correlation of 96 unrelated numbers is below this in all but one case in 3,000
_LEAST_NUMBERS = 24
_FIXES = {
    "": "At each start, load the latest checkpoint if there is one, with its optimizer and its step.",
    "trainer": "Call trainer.train(resume_from_checkpoint=get_last_checkpoint(output_dir)).",
    "lightning": 'Call trainer.fit(..., ckpt_path="last"), with ModelCheckpoint(save_last=True) and a fixed dirpath.',
    "accelerate": "At each start, call accelerator.load_state() if save_state() has left a checkpoint.",
    "deepspeed": "At each start, call engine.load_checkpoint(folder), which does nothing if there is none.",
}
_WRONG_KEYS = 'Load the weights too, and with strict=True: keys that differ by a prefix such as "module." load nothing.'


def extended(trail: Trail | None, mark: Mark) -> Trail | None:
    """Return the job's trail with this mark. Its start stays that of the job's first attempt."""
    values = [list(each) for each in mark.values]
    if not trail:
        return Trail(values, values, 0, mark.is_fresh) if mark.turn == 1 else None
    if mark.is_a_new_stage:
        return Trail(**{**vars(trail), "has_stages": True})
    return (
        Trail(**{**vars(trail), "latest": values, "steps": max(trail.steps, mark.turn - 1)}) if mark.turn > 1 else trail
    )


def finding(trail: Trail, mark: Mark, occasion: str, ranks: list[int]) -> Finding | None:
    """Judge an attempt's first mark. `occasion` is what has ended the attempt before, such as "restart"."""
    if trail.has_stages or trail.steps < _LEAST_STEPS or trail.start == trail.latest:
        return None
    is_sure = list(mark.values) == trail.start and (mark.is_fresh or trail.began_fresh)
    correlations = [_correlation(mark.values, earlier) for earlier in (trail.start, trail.latest)]
    if not (is_sure or (mark.is_fresh and all(each is not None and each < _UNRELATED for each in correlations))):
        return None
    summary = f"after the {occasion}, training {'has' if is_sure else 'has likely'} begun at its first step again"
    weights = "those that the job first began with" if is_sure else "unrelated to those that it had before"
    state = "has no state, and" if mark.is_fresh else "has been restored, but"
    evidence = [f"the optimizer {state} the weights are {weights}", f"it had taken at least {trail.steps} steps"]
    fix = _FIXES.get(mark.framework, _FIXES[""]) if mark.is_fresh else _WRONG_KEYS
    advice = ["If there is a checkpoint, stop the job before it saves over that.", fix]
    return Finding(kinds.NOT_RESUMED.name, summary, ranks, 1, mark.at, evidence, advice, is_sure)


def _correlation(first: Sequence[Sequence[float]], second: Sequence[Sequence[float]]) -> float | None:
    """Return how alike two marks are, from -1 to 1, or None if they cannot be compared."""
    if [*map(len, first)] != [*map(len, second)]:
        return None
    pairs = [(_normalised(a), _normalised(b)) for a, b in zip(first, second, strict=True)]
    pairs = [(a, b) for a, b in pairs if a and b]
    count = sum(len(a) for a, _ in pairs)
    products = (x * y * len(a) for a, b in pairs for x, y in zip(a, b, strict=True))
    return sum(products) / count if count >= _LEAST_NUMBERS else None


def _normalised(numbers: Sequence[float]) -> list[float]:
    """Return the numbers with a mean of 0 and a length of 1, or none if they are all the same."""
    mean = sum(numbers) / max(len(numbers), 1)
    length = math.hypot(*(each - mean for each in numbers))
    return [(each - mean) / length for each in numbers] if len(set(numbers)) > 1 and length else []
