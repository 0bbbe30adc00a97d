"""The *census*: a count of what a rank has on its GPU, taken once an out-of-memory error has ended the script.

The shim imports this file only then, so a healthy job pays nothing, and nor does one that catches the error. The
traceback still holds the script's variables, and through them the model, the optimizer and the autograd graphs. The
result has the shape of `Census` in wire/census.py.

The allocator is not asked. Its figures at the moment of the error are in the error's message, and `memory_stats` would
wait for its lock with the GIL held, for ever if another thread has that lock and waits for a stuck GPU.
"""

from __future__ import annotations

import gc
import os
import sys
from time import thread_time

from . import evaluating, holders, model_copies, variables
from .model_copies import registered
from .tensors import CPU, Tensors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, Iterable

    from .steps import StepCounter

_CPU_SECONDS = 1.0  # for each of the three searches: of all objects and modules, of the variables, and of the graphs
_MOST_HOLDERS = 20
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
_SHARDING_CLASSES = ("DTensor", "FlatParameter")


def take(message: str, frames: list[FrameType], counter: StepCounter | None) -> dict[str, object]:
    """Count what is on the GPU that the error's message names. `frames` are the traceback's, the outermost first."""
    torch = sys.modules["torch"]
    was_collecting = gc.isenabled()
    gc.disable()  # a collection would run the script's finalizers, and free what is to be counted
    try:
        with torch._C.DisableTorchFunction():
            return _Census(torch, message, frames, counter).take()
    finally:
        if was_collecting:
            gc.enable()


class _Census:
    def __init__(self, torch: Any, message: str, frames: list[FrameType], counter: StepCounter | None) -> None:
        self._torch, self._message, self._frames = torch, message, frames
        self._tensors = Tensors()
        self._counted: set[int] = set()  # storages
        self._visited: dict[int, object] = {}  # autograd's nodes by id. They are kept, so that no id comes twice
        self._in_graphs = 0
        self._deadline, self._is_complete = 0.0, True
        # Autograd numbers its nodes in order, so their numbers tell how many steps lie between two of them.
        self._nodes_by_the_last_step = (counter.autograd_count or 0) if counter else 0
        self._steps = counter.steps if counter else 0
        self._all, self._modules, self._optimizers = self._live_objects()
        stepped = {id(each) for optimizer in self._optimizers for each in _stepped_by(optimizer)}
        self._copies = model_copies.find(self._modules, stepped, self._tensors.size, self._has_time)
        in_copies = {id(each) for tree in self._copies.values() for each in tree}
        self._modules = [each for each in self._modules if id(each) not in in_copies]
        self._in_the_backward_pass: dict[int, object] = {}  # the nodes of the one that was under way, by id
        self._gpu = next(iter(_numbers_after("GPU", message)), None)
        if self._gpu is None:
            sizes = {(device, size) for each in self._all for _, device, size in self._tensors.storages(each)}
            self._gpu = max(((size, device) for device, size in sizes if device != CPU), default=(0, 0))[1]

    def take(self) -> dict[str, object]:
        model_state = self._model_state()
        found = self._holders()
        return {
            **model_state,
            "other": sum(each["size"] for each in found),
            "in_graphs": self._in_graphs,
            "weighs_graphs": hasattr(self._torch._C._autograd.SavedTensor, "data"),
            "holders": sorted(found, key=lambda each: (-each["size"], -each["items"]))[:_MOST_HOLDERS],
            "is_complete": self._is_complete,
            **self._call_of_the_model(),
            "has_expandable_segments": "expandable_segments:True" in self._allocator_settings().replace(" ", ""),
            "fellow_ranks": [pid for pid in _numbers_after("Process", self._message) if _is_a_fellow_rank(pid)],
            "is_on_anothers_gpu": self._is_on_anothers_gpu(),
        }

    def _start_the_clock(self) -> None:
        self._deadline = thread_time() + _CPU_SECONDS

    def _has_time(self) -> bool:
        has_time = thread_time() < self._deadline
        self._is_complete &= has_time
        return has_time

    def _live_objects(self) -> tuple[list[Any], list[Any], list[Any]]:
        """List all tensors that are on a GPU, all modules and all optimizers."""
        found: tuple[list[Any], list[Any], list[Any]] = [], [], []
        lists: dict[int, list[Any]] = {}  # by the id of a class
        for base, its_list in zip((self._torch.Tensor, self._torch.nn.Module, self._torch.optim.Optimizer), found):
            kinds = [base]
            for kind in kinds:
                lists[id(kind)] = its_list
                kinds += type.__subclasses__(kind)
        gc.unfreeze()  # `get_objects` leaves out what `gc.freeze` has set aside, as some trainers do with the model
        everything = gc.get_objects()
        self._start_the_clock()
        for start in range(0, len(everything), 100_000):
            for each in everything[start : start + 100_000] if self._has_time() else ():
                if (home := lists.get(id(type(each)))) is None:
                    continue
                if home is not found[0] or self._tensors.field(each, "is_cuda"):
                    home.append(each)
        return found

    def _count(self, tensors: Iterable[object], device: int | None = None) -> int:
        """Return the size of the tensors' storages on the GPU, or on `device`, that have not been counted before."""
        total = 0
        for tensor in tensors:
            for identity, where, size in self._tensors.storages(tensor):
                if where == (self._gpu if device is None else device) and identity not in self._counted:
                    self._counted.add(identity)
                    total += size
        return total

    def _is_on(self, device: int | None, value: object) -> bool:
        return any(where == device for _, where, _ in self._tensors.storages(value))

    # The model and its optimizer

    def _model_state(self) -> dict[str, object]:
        tensors = self._tensors
        parameters = registered(self._modules, "_parameters")
        stepped = {id(each): _stepped_by(each) for each in self._optimizers}
        # What an optimizer steps may be a copy of the model's parameters in a higher precision, and is then its state.
        if not parameters:
            parameters = list({id(each): each for group in stepped.values() for each in group}.values())
        shards = [variables.attributes(each).get("ds_tensor") for each in parameters]  # ZeRO's third stage
        device = self._gpu
        # Lightning moves the model and the optimizer to the CPU before it lets an exception through.
        is_lightning = any("lightning/" in frame.f_code.co_filename for frame in self._frames)
        if is_lightning and not any(self._is_on(device, each) for each in parameters):
            device = CPU

        def trainable(among: Iterable[object]) -> int:
            unique = {id(each): each for each in among if self._is_on(device, each)}.values()
            return sum(tensors.size(each) for each in unique if tensors.field(each, "requires_grad"))

        all_stepped = [each for group in stepped.values() for each in group]
        adams = [each for each in self._optimizers if {"Adam", "AdamW"}.intersection(variables.class_names(each))]
        state = [value for each in self._optimizers for value in _state_of(each)]
        of_the_model = self._count([*parameters, *shards], device)
        copies = self._count(all_stepped, device)
        moments = 2 * trainable(each for adam in adams for each in stepped[id(adam)])
        return {
            "parameters": of_the_model,
            **self._buffers(device),
            "trainable": trainable(parameters),
            "parameters_on_the_cpu": self._count(parameters, CPU),
            "gradients": self._count(map(tensors.gradient, [*parameters, *all_stepped]), device),
            "buckets": sum(trainable(bucketed) for bucketed in map(self._with_a_copy_in_buckets, self._modules)),
            "optimizer_state": copies + self._count(state, device),
            "adam_state": copies + moments if adams else 0,
            "is_sharded": any(each is not None for each in shards)
            or any(name in _SHARDING_CLASSES for each in parameters for name in variables.class_names(each)),
        }

    def _buffers(self, device: int | None) -> dict[str, object]:
        """Count the modules' buffers, and find the name that has most. Each layer may have its own of one name."""
        sizes: dict[str, int] = {}
        for module in self._modules:
            for key, buffer in variables.parts(variables.attributes(module).get("_buffers")):
                sizes[key[2:-2]] = sizes.get(key[2:-2], 0) + self._count([buffer], device)
        name = max(sizes, key=sizes.__getitem__, default="")
        largest = {"name": name, "size": sizes[name]} if name else None
        return {"buffers": sum(sizes.values()), "largest_buffer": largest}

    def _with_a_copy_in_buckets(self, module: object) -> list[object]:
        """List the parameters whose gradients a DDP module has room for, in native buffers that no tensor shows."""
        own = variables.attributes(module)
        if "reducer" not in own or "DistributedDataParallel" not in variables.class_names(module):
            return []
        parameters = list(own.get("_module_parameters", ()))
        are_views = own.get("gradient_as_bucket_view") is True
        return [each for each in parameters if not are_views or self._tensors.gradient(each) is None]

    # Everything else

    def _holders(self) -> list[dict[str, Any]]:
        """Weigh each variable that keeps tensors, and then the tensors that no variable was found for."""
        self._start_the_clock()
        outside_the_model = self._frames[: self._first_call_of_a_module()]
        named = holders.search(outside_the_model, self._is_wanted, self._has_time)
        self._start_the_clock()
        self._follow_the_backward_pass()
        # A container goes first, since its last item is often in a variable of its own too.
        found = [self._weigh(each) for each in sorted(named, key=lambda each: -each.length)]
        with_graphs = holders.Found("")
        by_size: dict[int, int] = {}  # how many there are of each size
        for tensor in self._all:
            if not self._has_time():
                break
            if self._tensors.field(tensor, "grad_fn") is not None:
                with_graphs.tensors.append(tensor)
            elif size := self._count([tensor]):
                by_size[size] = by_size.get(size, 0) + 1
        found.append({**self._weigh(with_graphs), "items": 1})
        found += [{"name": "", "size": size * n, "items": n, "is_container": True} for size, n in by_size.items()]
        return [each for each in found if each["size"]]

    def _is_wanted(self, value: object) -> bool:
        return id(value) in self._copies or self._is_on(self._gpu, value)

    def _follow_the_backward_pass(self) -> None:
        """Note the nodes of the graph that `backward` was called on, if the error came from there."""
        calls = (each for each in self._frames if each.f_code.co_filename.endswith("/torch/autograd/__init__.py"))
        given = dict(pair for frame in calls for pair in variables.of_frame(frame))
        roots = [each for name in ("tensors", "outputs") for _, each in variables.parts(given.get(name))]
        pending = [self._tensors.field(each, "grad_fn") for each in roots]
        while pending and self._has_time():
            if (node := pending.pop()) is not None and id(node) not in self._in_the_backward_pass:
                self._in_the_backward_pass[id(node)] = node
                pending += [each for each, _ in node.next_functions]

    def _weigh(self, found: holders.Found) -> dict[str, Any]:
        """Count a variable's tensors and what their graphs have saved, and describe it as a `Holder`."""
        size = largest = left_behind = 0
        numbers, pending = [], []  # `numbers` are those of the nodes that hold memory
        in_copies = [module for each in found.tensors for module in self._copies.get(id(each), ())]
        tensors = [each for each in found.tensors if id(each) not in self._copies]
        for tensor in tensors + registered(in_copies, "_parameters") + registered(in_copies, "_buffers"):
            own, node = self._count([tensor]), self._tensors.field(tensor, "grad_fn")
            size, largest = size + own, max(largest, own)
            if node is not None:
                pending.append(node)
                self._in_graphs += own
                numbers += _number_of(node) if own else []
        has_graph = bool(pending)
        uses: dict[int, int] = {}  # of each parameter, by the id of its node. A forward pass uses most of them once
        while pending and self._has_time():
            node = pending.pop()
            if not (earlier := node.next_functions):
                uses[id(node)] = uses.get(id(node), 0) + 1
            if id(node) not in self._visited:
                self._visited[id(node)] = node
                pending += [each for each, _ in earlier if each is not None]
                if saved := self._count(self._tensors.saved_by(node)):
                    size += saved
                    self._in_graphs += saved
                    left_behind += saved * (id(node) not in self._in_the_backward_pass)
                    numbers += _number_of(node)
        return {
            "name": found.name.encode(errors="backslashreplace").decode(),
            "size": size,
            "items": found.length or max(uses.values(), default=1),
            "is_container": bool(found.length),
            "has_graph": has_graph,
            "is_a_state_dict": found.is_a_state_dict,
            "has_weights": found.has_state_dicts or bool(in_copies),
            "is_a_librarys": found.is_a_librarys,
            "is_left_behind": bool(self._in_the_backward_pass) and left_behind > size / 2,
            "largest": largest,
            "steps_spanned": self._steps_spanned(numbers),
        }

    def _steps_spanned(self, numbers: list[int]) -> float | None:
        """Estimate how many finished steps lie between the oldest and the newest of some nodes."""
        if not (numbers and self._nodes_by_the_last_step):
            return None
        old = [number for number in numbers if number < self._nodes_by_the_last_step] or [0]
        return self._steps * (max(old) - min(old)) / self._nodes_by_the_last_step

    # What the script was doing

    def _first_call_of_a_module(self) -> int:
        """Return the index of the outermost frame that calls one of torch's modules, or the number of frames."""
        calls = (index for index, frame in enumerate(self._frames) if frame.f_code.co_name == "_call_impl")
        return next(calls, len(self._frames))

    def _call_of_the_model(self) -> dict[str, object]:
        index = self._first_call_of_a_module()
        if index == len(self._frames):
            return {}
        call: dict[str, Any] = dict(variables.of_frame(self._frames[index]))
        given = [part for name in ("args", "kwargs") for _, part in variables.parts(call.get(name))]
        shapes = [self._tensors.field(each, "shape") for each in given if variables.is_a(each, self._tensors.kind)]
        # A frozen model may be called in eval mode beside one that is trained.
        trained = [each for each in self._modules if self._has_trainable_parameters(each)]
        is_in_eval_mode = not any(variables.attributes(each).get("training") is True for each in trained)
        return {
            "batch": ["x".join(map(str, shape)) for shape in shapes if shape][:3],
            "is_evaluating": bool(trained) and is_in_eval_mode and evaluating.is_evaluation(self._frames[:index]),
        }

    def _has_trainable_parameters(self, module: object) -> bool:
        return any(self._tensors.field(each, "requires_grad") for each in registered([module], "_parameters"))

    def _allocator_settings(self) -> str:
        """Return the settings that the allocator last parsed, or for an older torch those of the environment."""
        if hasattr(self._torch._C, "_accelerator_getAllocatorSettings"):
            return str(self._torch._C._accelerator_getAllocatorSettings())
        return ",".join(os.environ.get(name, "") for name in _ALLOCATOR_SETTINGS)

    def _is_on_anothers_gpu(self) -> bool:
        local_rank, ranks = os.environ.get("LOCAL_RANK", ""), os.environ.get("LOCAL_WORLD_SIZE", "")
        gpus = len(getattr(self._torch.cuda, "default_generators", ()))  # counting them afresh would call the driver
        return local_rank.isdecimal() and ranks.isdecimal() and gpus >= int(ranks) > 1 and self._gpu != int(local_rank)


def _stepped_by(optimizer: object) -> list[object]:
    groups = (group for _, group in variables.parts(variables.attributes(optimizer).get("param_groups")))
    return [each for group in groups if type(group) is dict for _, each in variables.parts(group.get("params"))]


def _state_of(optimizer: object) -> list[object]:
    """List the values in an optimizer's state, and the items of those that are lists, as L-BFGS's history is."""
    values = [
        value
        for state in variables.values(variables.attributes(optimizer).get("state"))
        for value in variables.values(state)
    ]
    return values + [item for value in values if type(value) is list for item in value]


def _number_of(node: Any) -> list[int]:
    """Return a node's place in the order in which autograd made them, if this torch tells it."""
    return [node._sequence_nr()] if hasattr(node, "_sequence_nr") else []


def _numbers_after(word: str, message: str) -> list[int]:
    words = message.split()
    return [int(number) for before, number in zip(words, words[1:]) if before == word and number.isdecimal()]


def _is_a_fellow_rank(pid: int) -> bool:
    """Tell whether a process is another child of the agent, or of `--preload`'s zygote, that started this rank."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as stat:
            return pid != os.getpid() and int(stat.read().rpartition(b")")[2].split()[1]) == os.getppid()
    except (OSError, ValueError, IndexError):
        return False
