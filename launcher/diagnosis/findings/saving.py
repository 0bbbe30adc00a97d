"""The finding `slow-checkpoints`, for a job that spends much of its time on saving.

While one rank saves, the others save too or soon wait for it. So the job loses what its slowest saver spends.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ...node.wire.progress import Saves, Saving
from ...results import Finding
from ...text.words import plural, show_duration
from .. import kinds
from ..stacks import name_ranks

LEAST_LOSS, _LEAST_SECONDS = 0.1, 3.0  # the share of the time, and the seconds of all checkpoints together
_FAIR_LOSS = 0.03  # the share for which a longer interval is advised
_LONGEST_INTERVAL = 3600.0  # seconds. With more, a failure would cost more than the checkpoints do
_INTERVALS = {
    "trainer": "save_steps={} in TrainingArguments",
    "lightning": "every_n_train_steps={} for ModelCheckpoint",
}


def slowest_of(savings: Sequence[Saving]) -> Saving:
    return max(savings, key=lambda each: each.saves.own_seconds)


def loss_to(saves: Saves, training_seconds: float) -> float:
    """Return the share of the time that is lost. The last checkpoint counts with the steps that will follow it."""
    seconds = max(training_seconds, saves.count * saves.seconds_between)
    return min(saves.seconds / seconds, 0.99) if saves.seconds >= _LEAST_SECONDS and seconds else 0


def finding(savings: Sequence[Saving], world: int, loss: float) -> Finding:
    slowest = slowest_of(savings)
    saves = slowest.saves
    ranks = sorted(r for each in savings if each.saves.own_seconds >= saves.own_seconds / 2 for r in each.writers)
    what = "what is likely part of each checkpoint is" if saves.is_a_guess else "checkpoints are"
    summary = f"{what} slow, mostly at {saves.at}: the job loses about {loss:.0%} of its time to saving"
    steps = round(saves.steps_between)
    every = f"every {plural(steps, 'step') if steps > 1 else 'step'}, or {show_duration(saves.seconds_between)}"
    evidence = [f"one takes {show_duration(saves.seconds / saves.count)}, and one begins {every}"]
    if len(ranks) < world:
        who = f"{name_ranks(ranks)} {'save' if ranks[1:] else 'saves'}"
        evidence.append(f"{who}, and the others wait, which may count as their communication")
    advice = _advice(slowest, is_by_one_rank=len(ranks) == 1 < world)
    return Finding(kinds.SLOW_CHECKPOINTS.name, summary, ranks, None, saves.at, evidence, advice, not saves.is_a_guess)


def _advice(saving: Saving, is_by_one_rank: bool) -> list[str]:
    saves, advice = saving.saves, []
    step_seconds = max(saves.seconds_between - saves.seconds / saves.count, 0.01) / saves.steps_between
    seconds = min(saves.seconds / saves.count / _FAIR_LOSS, _LONGEST_INTERVAL)
    steps = int(float(f"{math.ceil(seconds / step_seconds):.1g}"))  # a round number
    if steps > 1.5 * saves.steps_between:
        setting = f", with {_INTERVALS[saving.framework].format(steps)}" if saving.framework in _INTERVALS else ""
        cost = saves.seconds / saves.count / (steps * step_seconds + saves.seconds / saves.count)
        every = show_duration(steps * step_seconds)
        advice.append(f"Save every {steps} steps{setting}: about every {every}, for {cost:.0%} of the time.")
    if saving.framework == "lightning":
        return [*advice, "Write while the steps go on, with Trainer(plugins=AsyncCheckpointIO())."]
    if saving.framework == "trainer":
        return [*advice, "Put output_dir on a faster disk, if there is one."]
    together = ", from all ranks" if is_by_one_rank else ""
    return [*advice, f"Write while the steps go on{together}, with torch.distributed.checkpoint.async_save."]
