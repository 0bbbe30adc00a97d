"""Reading what is in a batch, a dataset and a DataLoader's sampler, without running the script's own code."""

from __future__ import annotations

import itertools
import sys
from typing import Any, Iterator

from .. import variables
from .peeks import Piece

ELEMENTS = 16384  # that are read of a tensor
_MOST_ITEMS, _MOST_LEAVES = 16, 32  # of one container, and of a whole batch
_LEAST_SAMPLES = 16  # a shorter sequence in a dataset is not taken for its samples
# torch's samplers that know nothing of ranks.
_BLIND_SAMPLERS = {"BatchSampler", "RandomSampler", "SequentialSampler", "WeightedRandomSampler", "SubsetRandomSampler"}


def leaves(batch: object) -> list[Any]:
    """List the tensors in a batch, and a `Piece` for each array, text and number, as the peeker takes them."""
    return list(itertools.islice(_leaves(batch, depth=5), _MOST_LEAVES))


def _leaves(value: Any, depth: int) -> Iterator[Any]:
    if variables.is_a(value, sys.modules["torch"].Tensor):
        yield value
    elif type(value) in (str, bytes, int, float):
        yield Piece("", repr(value[:ELEMENTS] if type(value) in (str, bytes) else value).encode())
    elif _is_an_array(value):
        yield Piece("", sys.modules["numpy"].asarray(value).flat[:ELEMENTS].tobytes())
    elif depth:
        for part in _parts(value):
            yield from _leaves(part, depth - 1)


def _parts(value: Any) -> list[Any]:
    for kind in (list, tuple):
        if variables.is_a(value, kind):
            return list(itertools.islice(kind.__iter__(value), _MOST_ITEMS))
    mapping = value if variables.is_a(value, dict) else variables.attributes(value)
    return list(itertools.islice(dict.values(mapping), _MOST_ITEMS))


def _is_an_array(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    return bool(numpy) and variables.is_a(value, numpy.ndarray) and not value.dtype.hasobject  # type: ignore[union-attr]


def identity_of(dataset: object) -> list[Any]:
    """List what tells a dataset from another rank's, as `leaves` does. It is empty if its samples cannot be found.

    That is the start of each long sequence in it, such as its paths, its arrays and its labels, and its whole numbers,
    such as a shard's. Labels alone are not enough, since shards of sorted data have the same.
    """
    found: list[Any] = []
    has_samples, owners = False, [(dataset, 3), (_variables_of_getitem(dataset), 1)]
    for value, depth in owners:
        if _length(value) >= _LEAST_SAMPLES:
            found += [Piece("", repr(value).encode())] if type(value) is range else leaves(value)
            first = _parts(value)[:1] if variables.is_a(value, list) else None
            has_samples |= type(first[0]) not in (int, float) if first else getattr(value, "ndim", 0) > 1
        elif depth and len(owners) < 256:
            for name, part in variables.parts(value)[: 4 * _MOST_ITEMS]:
                has_samples |= name == "._fingerprint"  # of Hugging Face's datasets
                if name == "._fingerprint" or (type(part) is int and "seed" not in name):
                    found += leaves(part)
                else:
                    owners.append((part, depth - 1))
    return found if has_samples else []


def _variables_of_getitem(dataset: object) -> dict[str, object]:
    """Return the global variables and the closure that a dataset's `__getitem__` names."""
    function: Any = getattr(type(dataset), "__getitem__", None)
    if type(function) is not type(_length):
        return {}
    named = {name: function.__globals__[name] for name in function.__code__.co_names if name in function.__globals__}
    return {**named, **dict(variables.parts(function))}


def _length(value: Any) -> int:
    if variables.is_a(value, sys.modules["torch"].Tensor) or _is_an_array(value):
        return int(value.shape[0]) if value.ndim else 0
    return len(value) if type(value) in (list, tuple, range) else 0


def samplers_of(iterator: Any) -> list[Any]:
    """List the samplers that choose a DataLoader's samples, the outermost first."""
    found = [iterator._index_sampler]
    for sampler in found:
        known = variables.attributes(sampler)
        inner = known.get("batch_sampler", known.get("sampler"))
        found += [inner] if inner is not None and len(found) < 4 else []
    return found


def is_torchs(sampler: object) -> bool:
    return type(sampler).__module__.startswith("torch.utils.data.")


def knows_no_ranks(iterator: Any) -> bool:
    return all(is_torchs(each) and type(each).__name__ in _BLIND_SAMPLERS for each in samplers_of(iterator))


def is_a_stream(iterator: Any) -> bool:
    return variables.is_a(iterator._dataset, sys.modules["torch"].utils.data.IterableDataset)


def length_of_a_pass(iterator: Any) -> int | None:
    """Return the batches in a pass over a DataLoader. A script's own sampler is not asked, since it may shuffle."""
    are_known = all(
        is_torchs(each) or type(each).__module__.startswith("accelerate.") for each in samplers_of(iterator)
    )
    return len(iterator._index_sampler) if are_known and not is_a_stream(iterator) else None
