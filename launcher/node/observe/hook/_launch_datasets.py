"""Keeping Hugging Face datasets from answering `map` out of its cache, in a command whose inputs may have changed.

datasets keys that cache by the function's own code and arguments. After an edit to a file, a module or a variable that
the function reads, it serves the old result, and the function does not run. Nor could launch then see what it reads.
"""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

_CACHE_ARGUMENT = 10  # the place of load_from_cache_file among the arguments of map


def redo_maps(module: "Any", note: "Callable[[str, str], None]") -> None:
    """Patch datasets.arrow_dataset. `note` tells the tracer something."""
    import filecmp
    import functools
    import shutil

    if not hasattr(module, "Dataset"):
        return
    plain_map = module.Dataset.map

    @functools.wraps(plain_map)
    def map(dataset: object, *arguments: object, **options: object) -> object:
        if len(arguments) < _CACHE_ARGUMENT:
            options["load_from_cache_file"] = False
        return plain_map(dataset, *arguments, **options)

    def move(new: str, cached: str) -> object:
        """Put a result into the cache, unless it is there. Another job may have the old file mapped, over NFS."""
        if not (os.path.isfile(cached) and filecmp.cmp(new, cached, shallow=False)):
            return shutil.move(new, cached)
        os.unlink(new)
        note("written", "/" + os.path.abspath(cached))
        return cached

    module.Dataset.map = map
    module.shutil = type(shutil)(shutil.__name__)
    vars(module.shutil).update(vars(shutil), move=move)
