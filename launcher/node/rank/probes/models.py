"""Finding out what a script's models are: their DistributedDataParallel wrappers, their sharding, their names.

torch tells a global hook of each module that gets a child, and that is how wrappers and models become known here. They
are held weakly. The attributes that are read are private to torch and DeepSpeed.
"""

from __future__ import annotations

import sys
from typing import Any, Iterator, NamedTuple
from weakref import WeakValueDictionary, ref

from .. import torch_adapter, variables
from ..torch_adapter import ranks_of
from .peeks import is_a_dtensor


class Wrapper:
    """One DistributedDataParallel. `at` is the line that made it."""

    def __init__(self, ddp: Any, model: Any, at: str) -> None:
        self.ddp, self.at = ref(ddp), at
        self._trainable = {id(each) for _, _, each in named_parameters(model) if each.requires_grad}
        self.modules: set[int] = set()  # the ids of those in it
        self.names: dict[int, str] = {}  # of its parameters, by id
        self.averaged: set[int] = set()  # the ids of the parameters whose gradients it averages
        self.exempt: set[int] = set()  # and of those that may differ between ranks by design

    def survey(self, ddp: Any) -> None:
        """Fill in its modules and parameters as they now are. DDP itself only knows those that it was made with."""
        self.modules = {id(module) for _, module in _named_modules(ddp.module)}
        self.names, self.exempt = {}, set()
        for name, owner, parameter in named_parameters(ddp.module):
            self.names.setdefault(id(parameter), name)
            # With `max_norm`, an embedding rescales the rows that this rank has read.
            if name in ddp.parameters_to_ignore or variables.attributes(owner).get("max_norm") is not None:
                self.exempt.add(id(parameter))
        self.averaged = self._trainable.intersection(map(id, ddp._module_parameters))

    def bucket_sizes(self) -> set[int]:
        """Return the elements in each all-reduce that it makes, before and after it has rebuilt its buckets."""
        ddp = self.ddp()
        if ddp is None:
            return set()
        logged = ddp.logger._get_ddp_logging_data().strs_map
        sizes = ",".join(logged.get(key, "") for key in ("bucket_sizes", "rebuilt_bucket_sizes")).replace(",", " ")
        widths = {each.element_size() for each in ddp._module_parameters}
        return {int(size) // width for size in sizes.split() for width in widths}


class Sharding(NamedTuple):
    """How FSDP or DeepSpeed spreads a model."""

    ranks: list[int]  # those that should each have data of their own
    groups: list[list[int]]  # the ranks of each group in which it gathers parameters and reduces gradients


class Models:
    """The modules of one rank, in a job of `world` ranks."""

    def __init__(self, world: int) -> None:
        self._world = world
        self._parents: WeakValueDictionary[int, Any] = WeakValueDictionary()  # by id, since a module may have no hash
        self._wrappers: list[Wrapper] = []
        self.wrapped_at = ""  # the line that has made the latest wrapper, which may be gone

    def note_a_child(self, parent: Any, name: str, child: Any) -> bool:
        """Note that a module gets a child. Return whether that is a DistributedDataParallel getting its model."""
        self._parents[id(parent)] = parent
        return name == "module" and variables.is_a(
            parent, sys.modules[torch_adapter.DDP_MODULE].DistributedDataParallel
        )

    def add_a_wrapper(self, ddp: Any, model: Any, at: str) -> None:
        self._wrappers = [each for each in self._wrappers if each.ddp() not in (None, ddp)]
        self._wrappers.append(Wrapper(ddp, model, at))
        self.wrapped_at = at

    def wrappers(self) -> list[tuple[Wrapper, Any]]:
        """List the wrappers that are alive and complete, the latest first, each with its DistributedDataParallel."""
        alive = ((each, each.ddp()) for each in reversed(self._wrappers))
        return [(each, ddp) for each, ddp in alive if "reducer" in variables.attributes(ddp)]

    def has_a_group_of_all(self) -> bool:
        """Tell whether there is a default process group, and it has all the ranks of the job."""
        return self._world > 1 and len(ranks_of(torch_adapter.default_group())) == self._world

    def sharding(self) -> Sharding | None:
        """Return how the model is sharded, if it is. Call it within an optimizer's turn, which leads to DeepSpeed."""
        if (engine := torch_adapter.deepspeed_engine(sys._getframe())) is not None:
            ranks = ranks_of(engine.data_parallel_group)
            return Sharding(ranks, [ranks])
        found = [ranks_of(group) for group in self._groups_of_fsdp() if group is not None]
        return Sharding(max(found, key=len), found) if found else None

    def _groups_of_fsdp(self) -> Iterator[Any]:
        for module in list(self._parents.values()):
            if type(module).__name__ == "FullyShardedDataParallel":
                yield from map(variables.attributes(module).get, ("process_group", "_inter_node_pg"))
        states = getattr(sys.modules.get("torch.distributed._composable_state"), "_module_state_mapping", {})
        for state in list(states.values()):
            known = variables.attributes(state() if type(state) is ref else state)
            for parameters in known.get("_fsdp_param_groups") or [known.get("_fsdp_param_group")]:
                mesh = variables.attributes(variables.attributes(parameters).get("mesh_info"))
                yield from map(mesh.get, ("shard_process_group", "replicate_process_group"))

    def have_dropout(self) -> bool:
        """Tell whether some layer drops units or paths at random."""
        layers = (child for parent in list(self._parents.values()) for child in _children(parent))
        rates = (map(vars(layer).get, ("p", "dropout", "drop_prob")) for layer in layers if layer is not None)
        return any(type(rate) is float and 0 < rate < 1 for each in rates for rate in each)

    def names(self) -> dict[int, str]:
        """Name the parameters, by id, as the outermost model that holds each does. That takes a while."""
        parents = list(self._parents.values())
        children = {id(child) for parent in parents for child in _children(parent)}
        roots = (each for each in reversed(parents) if id(each) not in children)
        return {id(parameter): name for root in roots for name, _, parameter in named_parameters(root)}


def is_a_shard(parameter: Any) -> bool:
    """Tell whether a parameter is a DTensor, or belongs to the first FSDP or to DeepSpeed's ZeRO 3."""
    marks = ("_is_flat_param", "_fsdp_flattened", "ds_id")
    return is_a_dtensor(parameter) or not variables.attributes(parameter).keys().isdisjoint(marks)


def named_parameters(model: Any) -> Iterator[tuple[str, Any, Any]]:
    """Yield the name, the owner and the tensor of each parameter. A module's own methods may be the script's code."""
    for prefix, module in _named_modules(model):
        for name, parameter in vars(module).get("_parameters", {}).items():
            if parameter is not None:
                yield prefix + name, module, parameter


def _children(module: Any) -> list[Any]:
    return variables.values(vars(module).get("_modules"))


def _named_modules(model: Any) -> list[tuple[str, Any]]:
    found, seen = [("", model)], {id(model)}
    for prefix, module in found:
        for name, child in vars(module).get("_modules", {}).items():
            if child is not None and id(child) not in seen:
                seen.add(id(child))
                is_a_wrapper = name == "module" and "reducer" in vars(module)
                found.append((prefix if is_a_wrapper else f"{prefix}{name}.", child))
    return found
