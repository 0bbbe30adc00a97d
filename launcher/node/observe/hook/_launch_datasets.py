"""Keeping Hugging Face datasets from answering for a user's function out of its cache, once inputs may have changed.

datasets keys the results of `map` and `from_generator` by the function's own code and arguments. After an edit to a
file, a module or a variable that it reads, the old result is served, and the function does not run. Nor could launch
then see what it reads. A result that comes out the same stays in place: another job may have it mapped, over NFS.
"""

import os

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any, Callable

    Note = Callable[[str, str], None]  # tells the tracer something

_CACHE_ARGUMENT = 10  # the place of load_from_cache_file among the arguments of map


def _with_shutil(module: "Any", **functions: object) -> None:
    """Give a module a `shutil` of its own, in which these functions are replaced."""
    import shutil

    module.shutil = type(shutil)(shutil.__name__)
    vars(module.shutil).update(vars(shutil), **functions)


def _keep_if_the_same(pairs: "list[tuple[str, str]]", note: "Note") -> bool:
    """Tell whether each new file equals its cached one. If so, tell the tracer that the command has made those."""
    import filecmp

    if not all(os.path.isfile(cached) and filecmp.cmp(new, cached, shallow=False) for new, cached in pairs):
        return False
    for _, cached in pairs:
        note("written", "/" + os.path.abspath(cached))
    return True


def _redo_maps(module: "Any", note: "Note") -> None:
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
        if not _keep_if_the_same([(new, cached)], note):
            return shutil.move(new, cached)
        os.unlink(new)
        return cached

    module.Dataset.map = map
    _with_shutil(module, move=move)


def _redo_generators(module: "Any", note: "Note") -> None:
    """A builder writes to FOLDER.incomplete, removes FOLDER, and moves the one to the other."""
    import functools
    import shutil

    if not hasattr(module, "DatasetBuilder"):
        return
    plain_prepare = module.DatasetBuilder.download_and_prepare

    @functools.wraps(plain_prepare)
    def download_and_prepare(builder: object, *arguments: object, **options: object) -> object:
        if type(builder).__name__ == "Generator" and not arguments and not options.get("download_mode"):
            options["download_mode"] = "reuse_cache_if_exists"  # that is, the downloads and not the table
        return plain_prepare(builder, *arguments, **options)

    def rmtree(folder: str, **options: "Any") -> None:
        if not os.path.isdir(f"{folder}.incomplete"):  # or else `move` comes next
            shutil.rmtree(folder, **options)

    def move(new: str, cached: str) -> object:
        if new == f"{cached}.incomplete" and os.path.isdir(cached):
            if _keep_if_the_same([(f"{new}/{name}", f"{cached}/{name}") for name in os.listdir(new)], note):
                shutil.rmtree(new)
                return cached
            shutil.rmtree(cached)
        return shutil.move(new, cached)

    module.DatasetBuilder.download_and_prepare = download_and_prepare
    _with_shutil(module, rmtree=rmtree, move=move)


PATCHES = {"datasets.arrow_dataset": _redo_maps, "datasets.builder": _redo_generators}  # by the module that each takes
