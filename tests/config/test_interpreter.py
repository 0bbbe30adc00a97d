"""Which Python the ranks run on. tests/test_installing.py has the same for copies that uv and pipx have installed."""

import shlex
import site
import subprocess
import sys
from pathlib import Path

import pytest
from harness import BIN, ROOT

SYSTEM = "/usr/bin:/bin"
SHOW = "print(json.dumps([sys.prefix]))"


def environment(place, name, launch=False, receipt=""):
    """Make a virtual environment. With `launch`, it has a `launch` program and sees this checkout and its packages."""
    path = place / name
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", path], check=True)
    if launch:
        [packages] = path.glob("lib/*/site-packages")
        folders = [str(ROOT), *(each for each in sys.path if each.endswith("site-packages")), *site.getsitepackages()]
        (packages / "checkout.pth").write_text("\n".join(folders))
        place.write(f"{name}/bin/launch", f"#!{path}/bin/python\nfrom launcher.cli.main import main\nmain()", True)
    if receipt:
        (path / receipt).touch()
    return path


def planned(place, *program, **env):
    """Return the interpreter that --dry-run shows, relative to the test's folder."""
    job = place.spawn(*program, "--dry-run", "train.py", env={name: str(value) for name, value in env.items()}).ends()
    assert job.err == ""
    [command] = [line for line in job.out.splitlines() if line.startswith("command")]
    return shlex.split(command)[1].removeprefix(f"{place.path}/")


def test_a_tool_takes_the_python_of_the_shell(here):
    tool = environment(here, "tool", launch=True, receipt="uv-receipt.toml")
    project, other = environment(here, "project"), environment(here, "other")
    launch = tool / "bin/launch"
    for name in ("conda/bin/python", "three/python3", "old/python3", "old/python2.7", "wrapped/python"):
        here.write(name, f'#!/bin/sh\nexec {sys.executable} "$@"', executable=True)
    (here / "old/python").symlink_to("python2.7")
    here.write("pyenv/shims/python", "#!/bin/sh\necho 'pyenv: python: command not found' >&2; exit 127", True)
    here.write("pyenv/shims/python3", f'#!/bin/sh\necho hello; exec {other}/bin/python "$@"', True)

    def on(folder, **env):
        return planned(here, launch, PATH=f"{here / folder}:{SYSTEM}", **env)

    assert on("project/bin") == "project/bin/python"
    assert on("project/bin", VIRTUAL_ENV=other) == "project/bin/python"
    assert on("three", VIRTUAL_ENV=project) == "project/bin/python"  # a profile has reset PATH
    assert on("conda/bin", CONDA_PREFIX=here / "conda", CONDA_DEFAULT_ENV="base") == "conda/bin/python"
    assert on("three", VIRTUAL_ENV=here / "removed") == "three/python3"
    assert on("old") == "old/python3"
    assert on("wrapped") == "wrapped/python"
    assert on("pyenv/shims") == "other/bin/python"
    assert planned(here, launch, PATH=f"{tool}/bin:project/bin") == "project/bin/python"  # as under uvx
    assert planned(here, launch, PATH=f"{tool}/bin:{project}/bin", VIRTUAL_ENV=tool) == "tool/bin/python"
    assert planned(here, launch, PATH=here / "nothing") == "tool/bin/python"
    assert planned(here, launch, "--python", "other/bin/python", PATH=f"{project}/bin") == "other/bin/python"


def test_an_ordinary_installation_gives_way_only_to_an_environment_that_was_activated_over_it(here):
    project = environment(here, "project")
    active = {"VIRTUAL_ENV": project, "PATH": f"{project}/bin:{BIN}"}
    assert planned(here, "launch", **active) == "project/bin/python"

    def is_own(*program, **env):
        return Path(planned(here, *program, **env)).parent == BIN

    assert is_own(BIN / "launch", VIRTUAL_ENV=project, PATH=f"{project}/bin:{SYSTEM}")
    assert is_own(sys.executable, "-m", "launcher", **active)
    assert is_own("launch", VIRTUAL_ENV=project, PATH=f"{BIN}:{project}/bin")
    assert is_own("launch", CONDA_PREFIX=project, CONDA_DEFAULT_ENV="base", PATH=active["PATH"])
    by_pyenv = {**active, "PATH": f"{BIN}:{project}/bin", "PYENV_DIR": here.path}
    assert planned(here, "launch", **by_pyenv) == "project/bin/python"


def test_a_missing_module_is_blamed_on_the_python_that_lacks_it(here):
    project = environment(here, "project")
    env = {"VIRTUAL_ENV": str(project), "PATH": f"{project}/bin:{SYSTEM}"}
    verdict = here.launch(here.script("import only_there"), env=env, status=1).verdict
    assert f"it ran on {BIN}/python" in verdict["evidence"][-1]
    assert verdict["advice"][-1].endswith(f"--python {project}/bin/python")
    verdict = here.launch("--python", "python", here.script("import launcher"), env=env, status=1).verdict
    assert verdict["kind"] == "missing-module"
    assert f"`{project}/bin/python -m pip install .`" in verdict["advice"][1]


def test_the_library_keeps_its_callers_python(here):
    project = environment(here, "project")
    call = f"#!{sys.executable}\nimport launcher; launcher.run({here.script(SHOW)!r})"
    here.write("bin/launch", call, executable=True)  # whatever the caller is called
    job = here.spawn("launch", env={"VIRTUAL_ENV": str(project), "PATH": f"{project}/bin:{here / 'bin'}"})
    assert job.ends().said() == {0: [sys.prefix]}


def test_setup_changes_the_python_as_it_would_in_the_shell(here):
    tool = environment(here, "tool", launch=True, receipt="pipx_metadata.json")
    project, other = environment(here, "project"), environment(here, "other")
    env = {"VIRTUAL_ENV": str(project), "PATH": f"{project}/bin:{SYSTEM}"}
    here.script(SHOW)

    def after(setup, launch):
        return here.spawn(launch, "--setup", setup, "train.py", env=env).ends().said()[0][0]

    assert after(f"PATH={other}/bin:$PATH", tool / "bin/launch") == str(other)
    assert after("export A=1", tool / "bin/launch") == str(project)
    assert after(". project/bin/activate", BIN / "launch") == str(project)


@pytest.mark.slow
def test_a_batch_job_keeps_the_python_that_was_chosen_when_it_was_submitted(slurm):
    lab = slurm()
    tool = environment(lab, "tool", launch=True, receipt="uv-receipt.toml")
    project, other = environment(lab, "project"), environment(lab, "other")
    shim = f'#!/bin/sh\n[ -z "$SLURM_JOB_ID" ] && exec {project}/bin/python "$@"; exec {other}/bin/python "$@"'
    lab.write("shims/python", shim, executable=True)
    lab.env["PATH"] = f"{lab / 'shims'}:{lab.env['PATH']}"
    lab.script("print(json.dumps([sys.prefix, 'LAUNCH_DEFAULT_PYTHON' in os.environ]))")
    job = lab.spawn(tool / "bin/launch", "sbatch", "--nodes", 2, "--wait", "train.py").ends()
    assert job.said() == {rank: [str(project), False] for rank in (0, 1)}
