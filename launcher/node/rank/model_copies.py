"""Finding whole copies of the trained model, so that the census (gpu_census.py) does not take them for its parameters.

A *copy* is a module that is part of no other, that no optimizer steps, and that has the class and the size of one that
is trained. One or two, such as a moving average or a reference model, belong to the training and are not reported.
"""

from __future__ import annotations

from . import variables

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable, Iterable

_FEWEST = 3


def registered(modules: Iterable[object], registry: str) -> list[Any]:
    """List what modules keep in their `_parameters`, `_buffers` or `_modules`."""
    found = (each for module in modules for each in variables.values(variables.attributes(module).get(registry)))
    return [each for each in found if each is not None]


def find(
    modules: list[object], stepped: set[int], size: Callable[[object], int], has_time: Callable[[], bool]
) -> dict[int, list[object]]:
    """Return the modules of each copy, by the id of its outermost. `stepped` has the ids of the trained parameters."""
    inner = set(map(id, registered(modules, "_modules")))
    trained: list[object] = []
    idle = []
    for tree in (_tree(each) for each in modules if id(each) not in inner and has_time()):
        if stepped.isdisjoint(map(id, registered(tree, "_parameters"))):
            idle.append(tree)
        else:
            trained += tree  # the original may be inside a wrapper, such as DDP

    def likeness(tree: list[object]) -> tuple[int, int]:
        return id(type(tree[0])), sum(map(size, registered(tree, "_parameters")))

    classes = {id(type(tree[0])) for tree in idle}
    originals = {likeness(_tree(each)) for each in trained if id(type(each)) in classes and has_time()}
    copies = {id(tree[0]): tree for tree in idle if has_time() and (like := likeness(tree))[1] and like in originals}
    return copies if len(copies) >= _FEWEST else {}


def _tree(module: object) -> list[object]:
    """List a module and all that are in it."""
    tree, seen = [module], {id(module)}
    for each in tree:
        new = {id(child): child for child in registered([each], "_modules") if id(child) not in seen}
        seen.update(new)
        tree += new.values()
    return tree
