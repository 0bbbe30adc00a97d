"""Records of what the probes in a rank have seen of its training, and of the memory that the agent has seen grow.

The probes are in rank/probes/, and the rules that make findings of these records in the launcher's diagnosis/findings/.
A *turn* is one call of an optimizer's `step`. Steps count from 1, over the whole of a resumed run. A digest is a short
text that is equal for equal data, and is "" where there is nothing to compare.
"""

from typing import List, Literal, Sequence

from .records import Record

Framework = Literal["", "trainer", "lightning", "fabric", "accelerate", "deepspeed"]


class Observation(Record):
    """A rank sends one without `ranks`. Its agent fills in all of its ranks that have sent the same."""

    ranks: Sequence[int] = ()
    at: str = ""  # the line of the user's code
    framework: Framework = ""


class Pick(Record):
    """The first elements of one parameter, before a turn, and those of its gradient."""

    name: str
    weights: str  # a digest
    mix: float  # their alternating sum, which moves about as far as they do
    length: float  # their Euclidean length
    gradient: str  # a digest


class Weights(Observation):
    """One look at a *part* of the model: parameters of one optimizer that `group_size` ranks should hold alike.

    Their `role` is "wrapped" if a DistributedDataParallel averages their gradients; "late" if they are in one that was
    made without them; "outside" if they are not in the script's wrappers; "bare" if it has none; and "alone" if it has
    no process group either.

    `called` says how a wrapped model was last called: "through" its wrapper; "past" it; "unsynced", which is through it
    but under `no_sync` or `no_grad`; "never" through it; or "hooked", where the script has its own way to communicate.
    """

    part: str = ""  # a name that is the same in those ranks
    role: Literal["wrapped", "late", "outside", "bare", "alone"] = "bare"
    called: Literal["", "through", "past", "unsynced", "never", "hooked"] = ""
    group_size: int = 0
    turn: int = 0
    step: int = 0
    backward_passes: int = 0  # so far
    settings: str = ""  # the optimizer's, as in "lr=0.01 eps=1e-08"
    wrapped_at: str = ""  # the line that made the wrapper
    picks: Sequence[Pick] = ()


class Traffic(Observation):
    """What the rank has exchanged with others for `steps` steps, apart from a wrapper's own calls and from metrics.

    That is "nothing"; "averages", which have the sizes of its parameters; or "other", which includes what is not known.
    """

    sort: Literal["nothing", "averages", "other"] = "other"
    steps: int = 0
    is_in_each_step: bool = False  # the averages came in each step, for each parameter
    is_settled: bool = False  # there is traffic, or there has been none for longer than local SGD would wait
    is_last: bool = False  # it holds up to the script's end


class NotFinite(Observation):
    """The rank's weights, or a long row of its losses, are not finite from `step` on, or were found so then."""

    what: Literal["weights", "loss", "recovery"] = "weights"  # "recovery": they are finite again from `step` on
    defect: Literal["NaN", "infinite"] = "NaN"
    step: int = 0
    is_exact: bool = True  # the step before was looked at, and was finite
    finite_until: int = 0  # the last step after which they were seen to be finite, or 0
    parameter: str = ""
    are_many: bool = False  # others are likely not finite either
    loss_bad_at: int = 0  # the step whose loss was the first that is not finite, or 0
    loss_good_until: int = 0  # the last step before that whose losses were seen to be finite


class Batches(Observation):
    """Digests of the data of a few steps after `step`. Each is "" if the data hardly varied, or was not seen.

    A *blind* sampler is one of torch's that knows nothing of ranks, as its weighted one is too.
    """

    group: str = ""  # a name for the ranks that should each have data of their own
    group_size: int = 0
    step: int = 0
    source: Literal["none", "stream", "blind sampler", "weighted sampler", "own sampler"] = "none"
    batches: str = ""  # what the DataLoaders yielded
    fed: str = ""  # what the model's first layer got
    is_fed_whole: bool = False  # that was as large as the batch, so it is no slice of it
    losses: str = ""
    has_dropout: bool = False
    samples: Sequence[str] = ()  # for each tensor of the batches, with the dataset, if the sampler is blind


class RepeatingWorkers(Observation):
    """Two workers of a DataLoader that has this many yield the same batches."""

    step: int = 0
    workers: int = 0


class SameOrder(Observation):
    """The epoch that began at `step` has the order of the first, although its sampler shuffles."""

    step: int = 0
    sampler: str = ""  # its class's name
    lacks_set_epoch: bool = False  # it is torch's DistributedSampler, whose epoch has not changed


class Mark(Observation):
    """The first numbers of a few of rank 0's parameters, before a turn."""

    turn: int = 0
    is_fresh: bool = False  # this is the first turn, and the optimizer has no state from a checkpoint
    values: Sequence[List[float]] = ()
    is_a_new_stage: bool = False  # another optimizer has begun, as for the next fold. Nothing else is then given


class ProbeError(Observation):
    """A probe has raised, and is off. Only --verbose shows that."""

    text: str = ""


class Observations(Record):
    """What a rank, or all ranks of a host, have observed since the last time."""

    weights: Sequence[Weights] = ()
    traffic: Sequence[Traffic] = ()
    not_finite: Sequence[NotFinite] = ()
    batches: Sequence[Batches] = ()
    repeating_workers: Sequence[RepeatingWorkers] = ()
    same_order: Sequence[SameOrder] = ()
    mark: Sequence[Mark] = ()
    probe_errors: Sequence[ProbeError] = ()


class Growth(Record):
    """Memory that has kept growing in some of a host's ranks, or in the processes that they have started."""

    ranks: List[int]
    in_workers: bool
    rate: float  # bytes a second, in all of them together
    seconds: float  # for which it has grown so
    steps: int  # that were taken meanwhile
    size: int  # bytes, of the largest
    room: int  # bytes that are left, as of the latest reading
    limit: int  # the cgroup's, or 0 if the machine's own memory runs out first
    is_pressing: bool  # it calls for a finding. Otherwise it only bears on a verdict that memory has run out
