"""`--detach`: the job leads itself, and the commands reach it."""

import json
import os
import re
import signal

import pytest
from harness import LAUNCH, REPORT, proc, wait_until
from samples import IDLE

from launcher.node.checks.detaching import kills_at_logout

TRAIN = """
    from version import VERSION
    os.makedirs("out", exist_ok=True)
    open(f"out/rank{RANK}", "w").write(f"{VERSION} {ATTEMPT}")
    print("version", VERSION)
    if sys.argv[1:]:
        wait_for(f"{sys.argv[1]}/fail{ATTEMPT}" if RANK == 3 else "never")
        raise ValueError(f"loss is nan in attempt {ATTEMPT}")
"""


def detach(place, *words):
    job = place.command("--detach", *words)
    assert re.fullmatch(r"\S+\n", job.out), job
    return job.out.strip()


def lead_of(place):
    return wait_until(lambda: [pid for pid, line in place.processes().items() if "detach.lead" in line])[0]


@pytest.mark.slow
def test_from_a_laptop_to_a_verdict_and_the_outputs(hosts):
    lab = hosts(2)
    lab.script(TRAIN, "project/train.py")
    lab.write("project/.gitignore", "out/")
    lab.write("project/hostfile", "node1 slots=2\nnode2 slots=2")
    lab.sh("head", "cp -r project /tmp/code; echo VERSION = 1 >/tmp/code/version.py")

    def launch(*words, status=0):
        return lab.spawn("env", "-C", "/tmp/code", LAUNCH, *words).ends(status)

    assert "--sync" in launch("--hosts", "hostfile", "train.py", status=125).err
    assert launch("--hosts", "hostfile", "--sync", "train.py").out.count("version 1") == 4
    lab.sh("head", "echo VERSION = 2 >/tmp/code/version.py")
    options = "--hosts", "hostfile", "--sync", "--detach", "--name", "night", "--node-timeout", 4, "--max-restarts", 1
    started = launch(*options, "--notify", f"echo $LAUNCH_EVENT >>{lab.path}/events", "train.py", lab.path)
    assert "synced node[1-2]: 1 file sent" in started.err
    [run] = json.loads(launch("ps", "--json").out)
    assert (run["run_id"] + "\n", run["state"]) == (started.out, "running")
    assert lab.control("ps").count("head") == 0
    assert "ssh" not in lab.sh("node1", "ss -Htnp state established")

    attached = lab.spawn(LAUNCH, "attach").sees("version 2", 4)
    assert launch("stacks").out.count("wait_for") >= 1
    assert len(json.loads(launch("top", "--json").out)["ranks"]) == 4
    attached.signal(signal.SIGINT)
    attached.ends(130)
    lab.control("cut", "head")
    lab.sh("node1", "sleep 5")  # longer than --node-timeout
    (lab / "fail0").touch()
    (lab / "fail1").touch()
    wait_until(lambda: (lab / "events").exists() and (lab / "events").read_text() == "failure\nend\n", "the end")
    lab.control("heal", "head")
    lab.assert_clean()

    attached = launch("attach", "night", status=1)
    assert attached.out.count("version 2") == 8
    assert "synced node[1-2]" in attached.err
    assert re.search(r"launch: rank 3 on node2 .*loss is nan in attempt 1", attached.err)
    folder = launch("fetch", "night", "out").out.strip()
    fetched = lab.sh("head", f"cd /tmp/code/{folder}; grep -r . | sort")
    assert fetched.splitlines() == [f"node{1 + rank // 2}/out/rank{rank}:2 1" for rank in range(4)]
    lab.assert_clean()
    lab.control("crash", "node1")
    assert launch("logs", "night", "--rank", 3).out.count("version 2") == 2
    assert "attempt 1" in launch("explain", "night").out
    launch("report", "night", "--html", lab / "night.html")
    assert '"attempt 2: ranks run' in (lab / "night.html").read_text()  # the timeline has come from the lead


def test_a_waiting_spare_takes_over_and_stop_reaches_the_job(hosts):
    lab = hosts(3)
    lab.script("signal.signal(signal.SIGUSR1, lambda *_: print('saved'))\n" + IDLE)
    options = "--hosts", "nowhere,node[1-3]", "--nnodes", 2, "--max-restarts", 1, "--node-timeout", 3
    run_id = detach(lab, *options, "train.py")
    attached = lab.spawn(LAUNCH, "attach", run_id).sees("] up", 2)
    assert "launch" not in lab.sh("node1", "ss -Hltnp").replace("python", "launch")  # nobody can join any more
    lab.control("crash", "node2")
    attached.sees("node3 takes its place").sees("] up", 4)
    lab.command("signal", "USR1")
    attached.sees("] saved", 2)
    lab.command("stop", run_id)
    attached.ends(143)
    lab.assert_clean()


def test_machines_that_were_given_back(hosts):
    lab = hosts(1)
    done = detach(lab, "--hosts", "node1,", lab.script("sys.exit(3)", "short.py"))
    wait_until(lambda: not json.loads(lab.command("ps", "--json").out), "its end")
    lost = detach(lab, "--hosts", "node1,", lab.script(IDLE))
    lab.control("crash", "node1")
    assert "log is out of reach" in lab.command("attach", done, status=3).err
    assert f"launch stop --forget {lost}" in lab.command("stop", status=2).err
    lab.command("stop", "--forget", lost)
    assert [run["state"] for run in json.loads(lab.command("ps", "-a", "--json").out)] == ["unfinished", "failed"]


@pytest.mark.thorough
def test_a_notification_that_fails_at_the_end_is_in_the_log(here):
    detach(here, "--notify", "echo secret >/dev/null; exit 3", here.script(""))
    here.assert_clean(timeout=20)
    assert "--notify ended with status 3" in here.command("logs").out
    assert "secret" not in here.command("ps", "-a", "--json").out


def test_a_host_that_cannot_dial_the_lead_fails_the_launch(hosts):
    lab = hosts(2)
    rule = "ip saddr 10.77.0.2 tcp dport != 29500 tcp flags syn reject with tcp reset"
    lab.sh("node1", f"nft 'table ip wall {{ chain input {{ type filter hook input priority 0; {rule}; }}; }}'")
    job = lab.launch("--detach", "--hosts", "node[1-2]", "--master-port", 29500, lab.script(IDLE), status=125)
    assert (job.out, job.verdict["host"]) == ("", "node2")
    assert "cannot connect to the lead" in job.verdict["summary"]
    assert [run["state"] for run in json.loads(lab.command("ps", "-a", "--json").out)] == ["failed"]
    lab.assert_clean()


def test_on_this_machine_with_the_logs_and_the_report_left_to_the_lead(here):
    here.script(IDLE)
    run_id = detach(
        here, "--log-dir", "logs", "--report", "r.json", "--setup", "echo ready", "--prepare", "true", "train.py"
    )
    assert not (here / "r.json").exists()
    (here / "go").touch()
    attached = here.command("attach")
    assert (attached.out.count("] ready"), attached.out.count("] up")) == (1, 1)
    here.assert_clean(timeout=20)
    assert json.loads((here / "r.json").read_text())["run_id"] == run_id
    assert "up" in (here / f"logs/{run_id}/attempt-0/rank-0.log").read_text()


def test_losing_the_lead_ends_the_job(here):
    run_id = detach(here, here.script(IDLE))
    here.rank_pid(0)
    assert "TOKEN" not in proc(lead_of(here), "environ")
    os.kill(lead_of(here), signal.SIGKILL)
    here.assert_clean(timeout=20)
    assert "was killed" in here.command("attach", run_id, status=125).err


@pytest.mark.thorough
def test_a_stuck_agent_is_still_ended_by_its_guardian(here):
    detach(here, here.script("print('up'); os.kill(os.getppid(), signal.SIGSTOP); touch('stuck'); wait_for('never')"))
    wait_until((here / "stuck").exists)
    os.kill(lead_of(here), signal.SIGKILL)
    here.assert_clean(timeout=30)


@pytest.mark.parametrize(("file", "function"), [("launching.py", "_give_up_the_log"), ("lead.py", "_new_controller")])
def test_an_error_of_our_own_in_the_handover_leaves_a_verdict_and_no_process(here, file, function):
    launch = here.broken_launch(f"runtime/detach/{file}", function)
    (here / "broken").touch()
    job = here.spawn(*launch, "--detach", "--report", REPORT, here.script(IDLE)).ends(125)
    assert (job.out, "KeyError: 'bug'" in job.verdict["summary"] + (job.verdict["traceback"] or "")) == ("", True)
    here.assert_clean(timeout=20)


def test_the_library_detaches_too(here):
    here.script(IDLE)
    run_id = here.python("import launcher; print(launcher.run('train.py', detach=True).run_id)").out.strip()
    here.command("stop", run_id)
    here.assert_clean(timeout=20)


@pytest.mark.parametrize(
    ("words", "env", "status", "expected"),
    [
        (["nosuch.py"], {}, 125, "no such script"),
        (["--log-dir", "train.py/x", "train.py"], {}, 125, "--log-dir: cannot create"),
        (["train.py"], {"XDG_STATE_HOME": "/proc/none"}, 125, "nothing could reach a detached job"),
        (["--debug-rank", 0, "train.py"], {}, 2, "needs your terminal"),
        (["train.py"], {"SLURM_JOB_ID": "1"}, 2, "launch sbatch"),
    ],
)
def test_a_job_that_cannot_detach_never_starts(here, words, env, status, expected):
    here.script("touch('started')")
    job = here.command("--detach", *words, status=status, env=env)
    assert (job.out, expected in job.err) == ("", True), job
    here.assert_clean(timeout=20)
    assert not (here / "started").exists()


@pytest.mark.parametrize(
    ("settings", "user", "expected"),
    [
        ({}, "ann", False),
        ({"KillUserProcesses": "yes"}, "ann", True),
        ({"KillUserProcesses": "yes"}, "root", False),
        ({"KillUserProcesses": "yes", "KillExcludeUsers": "bob ann"}, "ann", False),
        ({"KillUserProcesses": "no", "KillOnlyUsers": "ann"}, "ann", True),
        ({"KillUserProcesses": "yes", "KillOnlyUsers": "bob"}, "ann", False),
    ],
)
def test_loginds_rule(settings, user, expected):
    assert kills_at_logout(settings, user) is expected


def test_a_host_that_kills_at_logout_is_refused(hosts):
    lab = hosts(1)
    lab.write("systemd/logind.conf.d/site.conf", "[Login]\nKillUserProcesses=yes\nKillExcludeUsers=admin\n")
    lab.sh("node1", "mkdir -p /etc/systemd; mount --bind systemd /etc/systemd")
    job = lab.launch("--detach", "--hosts", "node1,", lab.script(""), status=125)
    assert "kills your processes when you log out" in job.verdict["summary"]
    lab.launch("--hosts", "node1,", "train.py")


def test_the_warnings_of_its_start_reach_the_terminal_even_before_a_long_preprocessing(hosts):
    lab = hosts(2)
    other = detach(lab, "--hosts", "node[1-2]:2", lab.script(IDLE))
    lab.spawn(LAUNCH, "attach", other).sees("] up", 4)
    lab.script("", "second.py")
    words = "--detach", "--hosts", "node[1-2]:2", "--prepare", lab.script("wait_for('go')", "make.py"), "second.py"
    job = lab.command(*words)
    warnings = f"run {other} is already using slots 0,1", "share the working folder"
    assert [job.err.count(text) > 0 for text in warnings] == [True] * 2, job.err
    (lab / "go").touch()
    assert lab.command("attach", job.out.strip()).err.count("share the working folder") == 1
