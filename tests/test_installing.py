"""launch as people install it, away from this checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from harness import EXAMPLES, ROOT

import launcher


def pip(*words):
    subprocess.run([sys.executable, "-m", "pip", "--quiet", *map(str, words)], check=True)


def copy_source(lab):
    shutil.copytree(ROOT / "launcher", lab / "source/launcher")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(ROOT / name, lab / "source")


def make_project(lab):
    """Make an environment to train in, and a script that says which one it, and its shell commands, run in."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", lab / "project"], check=True)
    lab.script("import shutil; print(json.dumps([sys.prefix, shutil.which('python')]))")
    return [str(lab / "project"), str(lab / "project/bin/python")]


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_a_job(hosts, source):
    lab = hosts(1)
    copy_source(lab)
    lab.sh("head", "cd source; git init -q; git add .; git -c user.name=t -c user.email=t@invalid commit -qm all")
    if source == "wheel":
        pip("wheel", "--no-deps", "--wheel-dir", lab / "dist", lab / "source")
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", lab / "venv"], check=True)
    wanted = next((lab / "dist").iterdir()) if source == "wheel" else f"git+file://{lab / 'source'}"
    pip("--python", lab / "venv/bin/python", "install", "--no-compile", wanted)
    shutil.rmtree(lab / "source")
    lab.env["PATH"] = f"{lab / 'venv/bin'}:/usr/bin:/bin"
    shutil.copy(EXAMPLES / "hello.py", lab.path)
    lab.write("hostfile", "node1 slots=2")
    assert lab.sh("head", "python -c 'import launcher; print(launcher.__file__)'").startswith(str(lab / "venv"))
    assert lab.sh("head", "launch --hosts hostfile hello.py").count("hello from rank") == 2
    lab.spawn("launch", "--nproc-per-node", 2, "hello.py", "--bug").ends(1)
    assert "KeyError: 'learning_rate'" in lab.sh("head", "launch explain")
    assert lab.sh("head", "launch --version") == f"launch {launcher.__version__}\n"
    # This environment holds launch alone, so it is a tool's, though no installer has marked it as one.
    in_the_project = make_project(lab)
    job = lab.spawn(lab / "venv/bin/launch", "train.py", env={"PATH": f"{lab / 'project/bin'}:/usr/bin"})
    assert job.ends().said() == {0: in_the_project}


@pytest.mark.slow
def test_a_tool_of_uv_or_pipx_runs_the_job_in_the_projects_environment(hosts):
    lab = hosts(1)
    copy_source(lab)
    in_the_project = make_project(lab)
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", lab / "installers"], check=True)
    pip("--python", lab / "installers/bin/python", "install", "--no-compile", "uv", "pipx")
    folders = ("UV_TOOL_DIR", "UV_TOOL_BIN_DIR", "UV_CACHE_DIR", "PIPX_HOME", "PIPX_BIN_DIR", "PIPX_MAN_DIR")
    lab.env |= {name: str(lab / name) for name in folders}
    lab.env["PATH"] = f"{lab / 'project/bin'}:{lab / 'installers/bin'}:/usr/bin:/bin"

    def outside_the_cluster(*words):
        """Run a command where it can reach the package index, and return its output."""
        env = {**os.environ, **lab.env, "XDG_STATE_HOME": str(lab / "state")}
        return subprocess.run(words, env=env, cwd=lab.path, check=True, stdout=subprocess.PIPE, text=True).stdout

    by_uvx = outside_the_cluster("uvx", "--from", "./source", "launch", "--no-prefix", "train.py")
    assert json.loads(by_uvx) == in_the_project
    outside_the_cluster("uv", "tool", "install", "./source")
    outside_the_cluster("pipx", "install", "./source")
    for folder in ("UV_TOOL_BIN_DIR", "PIPX_BIN_DIR"):
        job = lab.spawn(lab / folder / "launch", "--hosts", "head:1,node1:1", "train.py").ends()
        assert job.said() == {0: in_the_project, 1: in_the_project}
        assert "warning" not in job.err
