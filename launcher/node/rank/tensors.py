"""Reading where a tensor's memory is, and what its autograd graph has saved, for the census of gpu_census.py.

Only what torch keeps on the CPU is read. Nothing here calls CUDA, takes the allocator's lock, allocates on a GPU, or
runs a hook or a subclass's method. Some calls are private to torch, and where one fails, less is counted.
"""

from __future__ import annotations

import sys

from . import variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Iterator

CPU = -1  # in place of a GPU's number
_RAW = "_raw"  # autograd's nodes have `_raw_saved_x` beside `_saved_x`, which would run hooks and recompute checkpoints


class Tensors:
    """Reads tensors through the methods of torch's native base class. Use it under `DisableTorchFunction`."""

    def __init__(self) -> None:
        self.kind: Any = sys.modules["torch"].Tensor
        self._base: Any = self.kind.__base__
        self._saved_names: dict[type, list[str]] = {}

    def field(self, tensor: object, name: str) -> Any:
        """Return a native attribute, such as `grad_fn`, or None if torch refuses."""
        try:
            return getattr(self._base, name).__get__(tensor)
        except Exception:
            return None

    def gradient(self, tensor: object) -> object:
        return self.field(tensor, "grad") if self.field(tensor, "is_leaf") else None  # for any other, torch would warn

    def plain(self, tensor: object, depth: int = 3) -> list[object]:
        """Return the tensors that have this one's data: itself, or those in a wrapper, like a DTensor's shard."""
        if not variables.is_a(tensor, self.kind):
            return []
        if type(tensor) is self.kind or not depth or not self.field(tensor, "_python_dispatch"):
            return [tensor]
        return [each for _, part in variables.parts(tensor) for each in self.plain(part, depth - 1)]

    def storages(self, tensor: object) -> list[tuple[int, int, int]]:
        """List the identity, the device and the size of each storage behind a tensor, on the CPU or a GPU."""
        found = []
        for each in self.plain(tensor):
            try:
                storage = self._base.untyped_storage(each)
                device = storage.device
                if device.type in ("cuda", "cpu"):
                    found.append((storage._cdata, CPU if device.type == "cpu" else device.index, storage.nbytes()))
            except Exception:  # a sparse tensor has no storage
                continue
        return found

    def size(self, tensor: object) -> int:
        """Return the bytes of a tensor's own elements, which is what a gradient of it would take."""
        return sum(self._base.numel(each) * self._base.element_size(each) for each in self.plain(tensor))

    def saved_by(self, node: Any) -> Iterator[object]:
        """Yield what a node of an autograd graph has saved for the backward pass, and not yet released."""
        if type(node) not in self._saved_names:
            self._saved_names[type(node)] = [name for name in dir(type(node)) if name.startswith(f"{_RAW}_saved_")]
        for name in self._saved_names[type(node)]:
            try:
                saved = getattr(node, name)
                for each in saved if type(saved) is tuple else (saved,):
                    yield each.data  # an older torch lacks this, so that its graphs seem to hold nothing
            except Exception:
                continue
