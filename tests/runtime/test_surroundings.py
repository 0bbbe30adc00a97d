"""The launcher outlasts slow links, bad disks, blocked readers and crowds."""

import signal
import subprocess
import sys

import pytest
from harness import LAUNCH, REPORT, wait_until
from samples import CROWD, IDLE, THROTTLE

# Longer than every time-out that these tests set.
OUTLASTS = "print('up'); wait_for(sys.argv[1]); [(print('on'), time.sleep(0.5)) for _ in range(16)]; print('outlasted')"


@pytest.mark.slow
def test_a_payload_that_takes_longer_than_the_node_timeout(hosts):
    lab = hosts(1)
    lab.sh("head", THROTTLE)
    call = "launcher.run(len, [os.urandom(3_000_000)], hosts=['node1:1'], node_timeout=4)"
    assert lab.python(f"import launcher; print({call}.values)").out == "[3000000]\n"


@pytest.mark.slow
def test_output_that_takes_longer_than_both_timeouts(hosts):
    lab = hosts(1)
    lab.sh("node1", THROTTLE)
    lab.script("for _ in range(40_000): print('x' * 99)")
    job = lab.launch("--hosts", "node1:1", "--hang-timeout", 4, "--node-timeout", 4, "--no-prefix", "train.py")
    assert len(job.raw) == 4_000_000


@pytest.mark.slow
def test_the_hang_clock_waits_for_the_preloaded_imports(here):
    here.write("heavy.py", "import time; time.sleep(5)")
    job = here.launch(
        "--preload", "heavy", "--hang-timeout", 2, here.script("print('up'); time.sleep(999)"), status=124
    )
    assert "] up" in job.out


@pytest.mark.parametrize("preload", [(), ("--preload", "decimal")], ids=["fresh", "preloaded"])
def test_a_cleaned_tmp_costs_no_restart(hosts, preload):
    lab = hosts(1)
    lab.script("touch(os.environ['LAUNCH_PREPARE_DIR'] + '/data')", "prep.py")
    lab.script("""
        open(os.environ["LAUNCH_PREPARE_DIR"] + "/data"); touch(os.environ["TORCHELASTIC_ERROR_FILE"])
        if not ATTEMPT: print("up"); wait_for("go"); sys.exit(3)
    """)
    options = ("--hosts", "node1:1", "--max-restarts", 1, "--setup", "rm -rf /tmp/launch-0", "--prepare", "prep.py")
    job = lab.start(*options, *preload, "train.py").sees("] up")
    lab.sh("head", "rm -rf /tmp/launch-0")
    wait_until(lambda: "train.py" in lab.command("ps").out, "the job to be listed again")
    lab.sh("node1", "rm -rf /tmp/launch-0")
    (lab / "go").touch()
    assert [verdict["returncode"] for verdict in job.ends().report["history"]] == [3]


@pytest.mark.parametrize(("files", "start"), [("*.py", 0), ("__pycache__/*.pyc", 16)])
def test_a_code_cache_that_is_full_of_zeros_heals(hosts, files, start):
    lab = hosts(1)
    lab.launch("--hosts", "node1:1", lab.script(""))
    zero = f"size=$(stat -c %s $f); truncate -s {start} $f; truncate -s $size $f"
    lab.sh("node1", f"for f in /tmp/launch-0/code/*/node/*/{files}; do {zero}; done")
    assert lab.launch("--hosts", "node1:1", "train.py").report["ok"]


@pytest.mark.slow
@pytest.mark.parametrize("what", ["logs", "report", "state", "folder", "node-dir"])
def test_a_hung_file_system_loses_no_host(hosts, what):
    lab = hosts(1)
    frozen = lab.freezable("head", "node1")
    options = {
        "logs": ("--log-dir", "nfs/logs"), "report": ("--report", "nfs/report.json"), "folder": ("--cwd", "nfs"),
    }.get(what, ())  # fmt: skip
    env = {"state": {"XDG_STATE_HOME": str(lab / "nfs")}, "node-dir": {"LAUNCH_NODE_DIR": str(lab / "nfs")}}.get(what)
    script = lab / lab.script(OUTLASTS + "; sys.exit(3)")
    job = lab.start("--hosts", "node1:1", "--node-timeout", 4, *options, script, frozen, env=env).sees("] up")
    frozen.touch()
    job.sees("launch: rank 0 on node1 exited with status 3")
    frozen.unlink()
    assert "outlasted" in job.ends(3).out
    assert what != "report" or (lab / "backing/report.json").exists()
    assert what != "logs" or "outlasted" in next(lab.path.glob("backing/logs/*/*/*")).read_text()


@pytest.mark.slow
def test_a_rank_that_a_hung_file_system_keeps_alive_only_delays_the_restart(hosts):
    lab = hosts(1)
    frozen = lab.freezable("node1")
    lab.script("""
        if ATTEMPT: sys.exit()
        print("up"); wait_for("frozen")
        if RANK: wait_for("0"); time.sleep(1); sys.exit(3)
        touch("0"); touch("nfs/checkpoint")
    """)
    job = lab.start("--hosts", "node1:2", "--max-restarts", 1, "--grace", 1, "train.py").sees("] up", 2)
    frozen.touch()
    job.sees("for that to end, in order to restart")
    frozen.unlink()
    assert job.ends().report["attempts"] == 2


@pytest.mark.parametrize(
    ("harm", "stored"), [("head -c 2m /dev/zero >disk/full || true", 1), ("mount -o remount,ro disk", 0)]
)
def test_a_full_or_read_only_disk_costs_only_its_files(hosts, harm, stored):
    """On a full disk the run's own report has its reserve. That of --report may find what is left of it."""
    lab = hosts(1)
    lab.sh("head", "mkdir disk; mount -t tmpfs -o size=1m none disk")
    options = ("--hosts", "node1:1", "--log-dir", "disk/logs", "--report", "disk/report.json")
    lab.script("print('up'); wait_for('go'); print('x' * 9999)")
    job = lab.start(*options, "train.py", env={"XDG_STATE_HOME": str(lab / "disk")}).sees("] up")
    wait_until(lambda: lab.sh("head", "cat disk/logs/*/*/* || true"), "the first line to be logged")
    lab.sh("head", harm)
    (lab / "go").touch()
    assert job.ends().err.count("will have gaps") == 1
    reports = lab.sh("head", "find disk -name report.json -size +0").split()
    assert len(set(reports) - {"disk/report.json"}) == stored
    assert job.err.count("cannot write the report") == 2 - len(reports)


# Records what the thread that owes heartbeats opens or imports, once the ranks are up.
AUDIT = """
    import os, sys, threading
    from launcher.cli.main import main
    def audit(event, args):
        if event in ("open", "import", "os.listdir") and threading.current_thread() is threading.main_thread():
            frame = sys._getframe()
            while frame and frame.f_code.co_name != "run" or frame and "controller" not in frame.f_code.co_filename:
                frame = frame.f_back
            if frame and not isinstance(args[0], int): os.write(2, f"TOUCHED {args[0]}\\n".encode())
    sys.addaudithook(audit)
    main()
"""


@pytest.mark.parametrize("ending", ["raise ValueError", "os.abort()", "time.sleep(999)", "os.kill(os.getppid(), 9)"])
def test_the_controllers_loop_touches_no_file(hosts, ending):
    lab = hosts(2)
    options = ("--hosts", "node[1-2]", "--nnodes", 1, "--max-restarts", 1, "--hang-timeout", 3, "--log-dir", "logs")
    job = lab.spawn(sys.executable, lab.write("audit.py", AUDIT), *options, lab.script(f"if not ATTEMPT: {ending}"))
    assert ("restarting" in job.ends().err, "TOUCHED" in job.err) == (True, False), job


FLOOD = """
    def save(*_): os.write(1, b"saving\\n" * 99999); touch("saved"); os._exit(0)
    signal.signal(15, save)
    os.write(1, b"x\\n" * 99999); touch("up")
    while True: os.write(1, b"x" * 9999 + b"\\n")
"""


@pytest.mark.slow
@pytest.mark.parametrize("how", ["stop", "ctrl-c"])
@pytest.mark.parametrize("blocked", [{}, {"stderr": subprocess.STDOUT}], ids=["stdout", "both"])
def test_a_blocked_reader_holds_up_neither_a_stop_nor_a_save(here, how, blocked):
    job = here.start("--grace", "1h", here.script(FLOOD), stdout=subprocess.PIPE, **blocked)
    wait_until((here / "up").exists)
    wchan = here / f"/proc/{here.rank_pid(0)}/wchan"
    wait_until(lambda: "pipe_write" in wchan.read_text(), "the rank to be held up")
    assert "train.py" in here.command("ps").out
    assert "rank 0 is in <module>" in here.command("stacks").out
    here.command("stop") if how == "stop" else job.signal(signal.SIGINT)
    job.ends(143 if how == "stop" else 130)
    assert (here / "saved").exists()


def test_setup_is_shown_as_it_goes(here):
    job = here.start("--setup", "echo waiting; until [ -e go ]; do sleep 0.05; done", here.script("")).sees("] waiting")
    (here / "go").touch()
    job.ends()


def test_an_open_port_is_announced_and_a_crowd_at_it_uses_up_nothing(hosts):
    lab = hosts(2)
    lab.script(IDLE)
    words = 'launch --report "$0" --nnodes 2 --node-rank $1 --master-addr node1 --log-dir logs -m train'
    (lab / "installed").mkdir()  # so that it is no script of this job's own
    (lab / "train.py").rename(lab / "installed/train.py")
    lab.env["PYTHONPATH"] = str(lab / "installed")
    first = lab.spawn("bash", "-c", f"ulimit -n 256; exec {words}", REPORT, 0, host="node1")
    first.sees("anybody who reaches port 29500 and knows the command line can join or stop this job. Set LAUNCH_TOKEN")
    lab.spawn(sys.executable, "-u", lab.script(CROWD, "crowd.py")).sees("crowded")
    assert len(list((lab / f"/proc/{first.pid}/fd").iterdir())) < 128
    second = lab.spawn("bash", "-c", words, REPORT, 1, host="node2").sees("] up")
    (lab / "go").touch()
    assert (first.ends().report["ok"], "LAUNCH_TOKEN" in second.ends().err) == (True, False)


@pytest.mark.parametrize(("ranks", "status"), [(44, 0), (100, 125)])
def test_the_limit_on_open_files_is_named(here, ranks, status):
    here.script(f"touch(str(RANK)); [wait_for(str(n)) for n in range({ranks})]")
    job = here.spawn("bash", "-c", f"ulimit -n 256; launch --preload decimal --nproc-per-node {ranks} train.py")
    assert ("the limit (`ulimit -n`) is 256" in job.ends(status).err) == bool(status)


@pytest.mark.parametrize(("slots", "status"), [(4096, 2), pytest.param(8, 0, marks=pytest.mark.slow)])
def test_a_huge_dry_run_is_answered_or_refused_in_little_memory(here, slots, status):
    here.write("hosts", f"n[1-65536] slots={slots}")
    job = here.spawn("bash", "-c", "ulimit -v 400000; launch --dry-run --report report -H hosts x.py").ends(status)
    assert "the limit is 524,288" in job.err if status else "524288 ranks on 65536 hosts" in job.out


@pytest.mark.parametrize("words", ["--help", "explain log", "--dry-run é.py"])
def test_output_that_cannot_be_written(here, words):
    here.write("log", 'Traceback (most recent call last):\n  File "é.py", line 1, in f\nValueError: é')
    assert here.command(*words.split(), env={"PYTHONIOENCODING": "ascii"}).out.isascii()
    for redirection, cause in ((">/dev/full", "No space left on device"), (">&-", "Bad file descriptor")):
        job = here.spawn("bash", "-c", f"{LAUNCH} {words} {redirection}").ends(1)
        assert job.err == f"launch: cannot write its output: {cause}.\n"
    assert here.spawn("bash", "-c", f"{LAUNCH} {words} 2>&-").ends().out


@pytest.mark.parametrize(("fd", "stream"), [(1, "stdout"), (2, "stderr")])
def test_a_jobs_output_that_cannot_be_written_is_warned_of_once(here, fd, stream):
    here.script(f"for n in range(3): print(n, file=sys.{stream}); time.sleep(0.02)")
    job = here.spawn("bash", "-c", f"{LAUNCH} train.py {fd}>/dev/full").ends()
    warning = f"launch: warning: cannot write to {stream}: No space left on device."
    assert job.err.count(warning) == (fd == 1)
    log = here.command("logs")
    assert (log.out + log.err).count(warning) == 1
    assert "] 2\n" in log.out
