"""Reading the first bytes of tensors, without waiting for a GPU and without running a kernel.

A CPU's tensor is read straight from its memory. A GPU's is copied to pinned memory without blocking, and is read at a
later call, once an event behind the copy has been reached.
"""

from __future__ import annotations

import ctypes
import math
import struct
import sys
import zlib
from collections import deque
from typing import Any, Callable, Iterable, List, NamedTuple, Optional, Sequence

from .. import variables

_MOST_PENDING = 256  # peeks that the GPU has yet to reach. Further ones are dropped
_FORMATS = {"float16": "e", "float32": "f", "float64": "d"}
# For each type, its width, and the highest bytes of the numbers that may be NaN or infinite: those whose exponent has
# all its bits set there.
_HIGHEST_BYTES = {
    "float16": (2, b"\x7c\x7d\x7e\x7f\xfc\xfd\xfe\xff"),
    "bfloat16": (2, b"\x7f\xff"),
    "float32": (4, b"\x7f\xff"),
    "float64": (8, b"\x7f\xff"),
}


class Piece(NamedTuple):
    """The first bytes of a tensor, and the name of its type, such as "float32"."""

    dtype: str
    data: bytes

    def numbers(self) -> Sequence[float]:
        """Return its floating-point numbers. A piece of any other type has none."""
        if self.dtype == "bfloat16":  # which is the upper half of a float32
            wide = bytearray(2 * len(self.data))
            wide[2::4], wide[3::4] = self.data[0::2], self.data[1::2]
            return Piece("float32", bytes(wide)).numbers()
        letter = _FORMATS.get(self.dtype)
        return struct.unpack(f"<{len(self.data) // struct.calcsize(letter)}{letter}", self.data) if letter else ()

    def defect(self) -> str:
        """Return "NaN" if it holds one, or else "infinite" if it holds such a number, or else ""."""
        width, suspects = _HIGHEST_BYTES.get(self.dtype, (1, b""))
        highest = self.data[width - 1 :: width]
        if highest.translate(None, suspects) == highest:
            return ""
        numbers = self.numbers()
        return "NaN" if any(map(math.isnan, numbers)) else "infinite" if any(map(math.isinf, numbers)) else ""


Pieces = List[Optional[Piece]]  # None stands for a tensor that cannot be read


def digest(parts: Iterable[Piece | str | None]) -> str:
    """Return a short text that is equal, in all ranks, for equal pieces and texts."""
    value = 0
    for part in parts:
        data = part.data if isinstance(part, Piece) else f"{part}\0".encode(errors="backslashreplace")
        value = zlib.crc32(data, value)
    return f"{value:08x}"


def is_a_dtensor(value: object) -> bool:
    return type(value).__name__ == "DTensor" and type(value).__module__.startswith("torch.distributed.")


class Peeker:
    """Takes peeks, and hands each to its callback once it can be read, in the order in which they were taken."""

    def __init__(self, torch: Any) -> None:
        self._torch, self._plain_types = torch, (torch.Tensor, sys.modules["torch.nn.parameter"].Parameter)
        self._pending: deque[tuple[list[Any], list[Any], Callable[[Pieces], object]]] = deque()  # with events, copies

    @property
    def may_wait(self) -> bool:
        """Tell whether the rank uses a GPU, so that a callback may come only at a later call."""
        return bool(self._torch.cuda._initialized)

    def local(self, value: Any) -> Any:
        """Return the plain tensor that has this one's data in this rank, such as a DTensor's shard, or else None."""
        if type(value) not in self._plain_types:
            value = value._local_tensor if is_a_dtensor(value) else value
            if not variables.is_a(value, self._torch.Tensor) or value._python_dispatch:
                return None
        is_dense = value.layout is self._torch.strided and not value.is_nested
        return value if is_dense and (value.is_cpu or value.is_cuda) else None

    def peek(self, wanted: Iterable[Any], elements: int, done: Callable[[Pieces], object]) -> None:
        """Have `done` called with up to that many elements of each tensor. A `Piece` among them is passed as it is."""
        if len(self._pending) >= _MOST_PENDING:
            return
        copies, devices = [], set()
        for value in wanted:
            tensor: Any = None if type(value) is Piece else self.local(value)
            count = 0 if tensor is None else _readable_elements(tensor, elements)
            if not count:
                copies.append(value if type(value) is Piece else None)
            elif tensor.is_cpu:
                copies.append(_read(tensor, count))
            else:
                copies.append(tensor.detach().as_strided((count,), (1,)).to("cpu", non_blocking=True))
                devices.add(tensor.get_device())
        if devices or self._pending:
            events = [self._torch.cuda.current_stream(device).record_event() for device in devices]
            self._pending.append((events, copies, done))
        else:
            done(copies)

    def hand_over(self) -> None:
        """Call back for the peeks that the GPU has finished."""
        while self._pending and all(event.query() for event in self._pending[0][0]):
            _, copies, done = self._pending.popleft()
            done([each if each is None or type(each) is Piece else _read(each, each.numel()) for each in copies])


def _readable_elements(tensor: Any, most: int) -> int:
    """Return how many elements can be read from where a tensor begins. Sharding may have freed its storage."""
    count = tensor.numel()
    if count and not tensor.is_contiguous():
        count = 1 + sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride()))
    try:
        stored = tensor.untyped_storage().nbytes() // tensor.element_size() - tensor.storage_offset()
        return max(min(count, most, stored), 0) if tensor.data_ptr() else 0
    except RuntimeError:  # it has no storage, as under vmap
        return 0


def _read(tensor: Any, count: int) -> Piece:
    data = ctypes.string_at(tensor.data_ptr(), count * tensor.element_size())
    return Piece(str(tensor.dtype).rpartition(".")[2], data)
