"""What may import what."""

import ast
import graphlib
import re
import sys

import pytest
from harness import ROOT


def test_starting_a_job_loads_nothing_slow(here):
    here.write("t.py", "")
    job = here.spawn(sys.executable, "-X", "importtime", "-m", "launcher", "t.py").ends()
    loaded = {line.rpartition("|")[2].strip().partition(".")[0] for line in job.err.splitlines()}
    assert "launcher" in loaded
    assert not loaded & {
        "torch",
        "typer",
        "rich",
        "fabric",
        "paramiko",
        "filelock",
        "cloudpickle",
        "asyncio",
        "webencodings",
    }


PACKAGE = ROOT / "launcher"
MANUAL = (ROOT / "docs/architecture.md").read_text()
TABLE = re.findall(r"^\| `([\w/]+)/` \|", MANUAL, re.M)
# Each may import only from those after it.
LAYERS = [
    "__main__", "__init__", TABLE[0], "api", "handles", "once", *(name for name in TABLE[1:] if "/" not in name),
    "options", "events", "results", "errors", "node",
]  # fmt: skip
NODE_LAYERS = ["entry", *(name.removeprefix("node/") for name in TABLE if "/" in name), "location", "__init__"]
# JobFailed holds a Result, and reading a report raises LaunchError. This import is for mypy alone.
ONLY_A_TYPE = ("errors", "results")


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts)


MODULES = {name_of(path): ast.parse(path.read_text()) for path in PACKAGE.rglob("*.py")}


def imports_of(module):
    """Name our modules that one imports, also inside functions."""
    for found in ast.walk(MODULES[module]):
        if isinstance(found, ast.ImportFrom) and found.level:
            source = [*module.split(".")[: -found.level], *filter(None, [found.module])]
            for alias in found.names:
                choices = ([*source, alias.name], [*source, alias.name, "__init__"], source, [*source, "__init__"])
                target = next(name for name in map(".".join, choices) if name in MODULES)
                if (module, target) != ONLY_A_TYPE and alias.name != "__version__":
                    yield target


def test_no_imports_form_a_circle():
    order = graphlib.TopologicalSorter({module: set(imports_of(module)) for module in MODULES}).static_order()
    assert set(order) == set(MODULES)


@pytest.mark.parametrize(("inside", "layers"), [("", LAYERS), ("node.", NODE_LAYERS)], ids=["launcher", "node"])
def test_imports_run_down_the_layers(inside, layers):
    def depth(module):
        return layers.index(module.removeprefix(inside).partition(".")[0])

    pairs = [(module, target) for module in MODULES if module.startswith(inside) for target in imports_of(module)]
    assert len(pairs) > 50
    assert [(module, target) for module, target in pairs if depth(target) < depth(module)] == []


SLURMS = r"\b(SLURMD?|SBATCH|SRUN)[_|]|\b(scontrol|srun|scancel|squeue|salloc|sacct|sinfo|slurmstepd|sbatch)\b"
OWN_COMMAND = r'launch sbatch|"sbatch"(?=:)|def sbatch|: sbatch,|sbatch_option:'


def test_slurms_variables_and_programs_are_named_only_in_its_folder_on_the_nodes_and_by_the_readers_of_logs():
    texts = {name_of(path): re.sub(OWN_COMMAND, "", path.read_text()) for path in PACKAGE.rglob("*.py")}
    naming = {module for module, text in texts.items() if re.search(SLURMS, text)}
    assert "schedulers.slurm.client" in naming
    assert [each for each in naming if not each.startswith(("schedulers.slurm.", "node.", "diagnosis.logs."))] == []


def test_every_module_opens_by_saying_what_it_is():
    assert [name for name, tree in MODULES.items() if not ast.get_docstring(tree)] == []


def test_the_root_holds_only_what_users_import():
    names = {path.stem for path in PACKAGE.glob("*.py")}
    assert names == {"__init__", "__main__", "api", "errors", "events", "handles", "once", "options", "results"}


def test_a_node_needs_only_the_standard_library():
    used = set()
    for module in (name for name in MODULES if name.startswith("node.")):
        assert all(target.startswith("node.") for target in imports_of(module)), module
        for found in ast.walk(MODULES[module]):
            if isinstance(found, ast.Import):
                used.update(alias.name for alias in found.names)
            elif isinstance(found, ast.ImportFrom) and not found.level:
                used.add(found.module)
    used.remove("typing_extensions")  # for mypy alone: test_oldest_python.py imports every module without it
    assert {name.partition(".")[0] for name in used} <= sys.stdlib_module_names
    # These hook into fork as they are imported, which goes wrong beside one: see node/system/threads.py.
    assert not {name.partition(".")[0] for name in used} & {"concurrent", "logging", "asyncio"}


def test_the_tests_mirror_the_source():
    def folders(top):
        return {path.parent.name for path in top.glob("*/*.py")}

    assert folders(ROOT / "tests") == folders(PACKAGE) | {"support", "released", "sites", "gpu"}


def test_the_manuals_table_has_every_folder():
    folders = {str(path.parent.relative_to(PACKAGE)) for path in PACKAGE.glob("*/**/__init__.py")} - {"node"}
    rows = re.findall(r"^\| `([\w/]+)/` \|(.*)", MANUAL, re.M)
    inner = (f"{folder}/{name}" for folder, text in rows for name in re.findall(r"`([\w/]+)/`", text))
    assert {*TABLE, *inner} == folders
