"""`[tool.launch]` in pyproject.toml."""

import pytest
from samples import SHOW_ENV

PROJECT = """
[project]
name = "café"

[tool.launch]
nproc-per-node = 2
no_prefix = false
requeue = true
partition = "gpus"
env = { A = "hush1", B = 2 }
"""


@pytest.mark.slow
def test_the_command_line_wins_and_only_launchs_own_commands_read_it(here):
    (here / "pyproject.toml").write_text(PROJECT, encoding="utf-8-sig", newline="\r\n")
    here.script(SHOW_ENV)

    def seen(*words):
        env = here.launch(*words, "train.py").said()[0]
        return env["WORLD_SIZE"], env.get("A"), env.get("B")

    assert seen() == ("2", "hush1", "2")
    assert seen("--nproc-per-node", 1, "--env", "B=3") == ("1", "hush1", "3")
    assert seen("--env-file", here.write("vars", "B=4")) == ("2", "hush1", "4")
    piped = here.spawn("bash", "-c", "launch --env-file <(echo B=5) train.py").ends().said()[0]
    assert (piped["A"], piped["B"]) == ("hush1", "5")
    assert seen("--no-config") == seen("torchrun") == ("1", None, None)
    assert here.python("import launcher; print(len(launcher.run('train.py').ranks))").out.endswith("\n1\n")
    assert here.command("exec", "printenv", "B").out.endswith("] 2\n")
    assert '"ranks": 2' in here.command("check", "--json").out


def test_dry_run_says_where_each_value_came_from(here):
    here.write("pyproject.toml", PROJECT + 'hosts = ["a.invalid"]\nprepare = ["mk.py", "a b"]')
    out = here.launch("--dry-run", "--grace", 5, "--env", "C=hush2", "train.py").out
    lines = {" ".join(line.split()) for line in out.splitlines()}
    assert {"2 ranks on 1 host", "prepare mk.py 'a b'", "--nproc-per-node 2 pyproject.toml"} < lines
    assert {"--grace 5 the command line", "--env A --env B --env C pyproject.toml and the command line"} < lines
    script = here.command("sbatch", "--dry-run", "train.py").out
    assert all(
        text in script
        for text in ("run --no-config", "  --nproc-per-node 2", "#SBATCH --requeue", "--partition=gpus", "# From")
    )
    assert "hush" not in out + script


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("nproc-per-nod = 2", "has no key nproc-per-nod. Did you mean nproc-per-node?"),
        ("nproc-per-node = 0", "in [tool.launch], nproc-per-node '0': expected a whole number"),
        ("quiet = 'yes'", "expected true or false"),
        ("grace = [1]", "not a list"),
        ("grace = true", "expected TIME"),
        ("hosts = 'a,'\nhostfile = 'b,'", "twice"),
        ("prepare-dir = 'c'", "pyproject.toml gives --prepare-dir"),
        ("nnodes = 2", "pyproject.toml gives --nnodes"),
        ("hosts = 'nosuch'", "pyproject.toml gives --hosts"),
        ("log-dir = '$UNSET/logs'", "uses $UNSET"),
        ("grace = 5m", "line 2"),
    ],
)
def test_a_mistake_gets_one_line(here, text, message):
    here.write("pyproject.toml", f"[tool.launch]\n{text}")
    said = here.command("train.py", status=2).err
    assert message in said
    assert "pyproject.toml" in said
    assert said.count("\n") == 1


@pytest.mark.parametrize(
    ("words", "hint"),
    [
        ("", "pyproject.toml gives --hosts; --no-config ignores that file.\n"),
        ("--hosts=--grace", "'--grace,'.\n"),  # the message merely quotes a flag that the project gives
        ("--nproc-per-node 0", "gpu, cpu or auto.\n"),
    ],
)
def test_an_error_names_only_those_of_the_projects_options_that_it_is_about(here, words, hint):
    here.write("pyproject.toml", "[tool.launch]\nhosts = 'nosuch'\ngrace = 5")
    assert here.command(*words.split(), "train.py", status=2).err.endswith(hint)


def test_another_tools_mistake_stops_no_job(here):
    here.write("pyproject.toml", "[project\ndescription = 'we launch things'")
    assert here.launch(here.script("")).report["ok"]
