"""Nothing is left running, and a healthy job is left alone."""

import os
import re
import signal
import subprocess

import pytest
from harness import LAUNCH, REPORT, children_of, parent_of, proc, state_of, wait_until
from samples import IDLE, UNRULY

CHECKPOINTS = """
    def save(*_):
        print("saving"); wait_for("saved"); print("saved"); sys.exit(0)
    signal.signal(signal.SIGTERM, save)
    print("up"); time.sleep(999)
"""


@pytest.mark.parametrize("preload", [(), ("--preload", "decimal")], ids=["fresh", "preloaded"])
@pytest.mark.parametrize(("ending", "status"), [("pass", 0), ("sys.exit(3 * RANK)", 3)])
def test_after_the_ranks_end(here, ending, status, preload):
    job = here.start("--nproc-per-node", 2, *preload, here.script(f"{UNRULY}    {ending}")).sees("] up", 4)
    (here / "go").touch()
    job.ends(status)
    here.assert_clean()


@pytest.mark.parametrize("stage", ["setup", "prepare", "train"])
@pytest.mark.parametrize("name", ["SIGINT", "SIGTERM", "SIGHUP", "SIGKILL"])
def test_a_signal_to_the_launcher_in_every_stage(hosts, name, stage):
    lab, number = hosts(2), signal.Signals[name]
    lab.script(UNRULY.replace("print('up', flush=True)", "open(f'up{time.time_ns()}', 'w')"))
    options = {"setup": ("--setup", "python train.py"), "prepare": ("--prepare", "train.py"), "train": ()}[stage]
    job = lab.start("--hosts", "node[1-2]", *options, "train.py")
    wait_until(lambda: len(list(lab.path.glob("up*"))) == 2, lambda: str(job))
    job.signal(number)
    job.ends(-9 if name == "SIGKILL" else 128 + number)
    assert name == "SIGKILL" or job.verdict["kind"] == "interrupted"
    lab.assert_clean()


def test_ctrl_c_while_connecting(hosts):
    lab = hosts(2)
    lab.control("cut", "node2")
    job = lab.start("--hosts", "node[1-2]", lab.script(IDLE))
    wait_until(lambda: re.search(r"^node1 .* -I -S ", lab.control("ps"), re.M), "an agent")
    job.signal(signal.SIGINT)
    assert job.ends(130).verdict["stage"] == "connect"
    lab.assert_clean()


@pytest.mark.parametrize("what", ["agent", "guardian", "ssh", "crash", "cable", "frozen-agent", "fabric-cable"])
def test_a_lost_host_is_named_and_ends_its_own_ranks(hosts, what):
    lab = hosts(2)
    transport = "fabric" if "fabric" in what else "ssh"
    job = lab.start("--hosts", "node[1-2]:2", "--node-timeout", 5, "--transport", transport, lab.script(UNRULY))
    job.sees("] up", 8)
    agent = parent_of(lab.rank_pid(2))
    if what == "crash" or what.endswith("cable"):
        lab.control("crash" if what == "crash" else "cut", "node2")
    else:
        victim = lab.ssh_to("node2") if what == "ssh" else parent_of(agent) if what == "guardian" else agent
        os.kill(victim, signal.SIGSTOP if what == "frozen-agent" else signal.SIGKILL)
    verdict = job.ends(125).verdict
    assert (verdict["kind"], verdict["hosts"], verdict["ranks"]) == ("host-lost", ["node2"], [2, 3])
    lab.assert_clean()


def test_a_host_that_cannot_confirm_a_stop_is_named(hosts):
    lab = hosts(2)
    job = lab.start("--hosts", "node[1-2]", "--node-timeout", "1h", lab.script(IDLE)).sees("] up", 2)
    lab.control("cut", "node2")
    job.signal(signal.SIGINT)
    job.sees("stopping").signal(signal.SIGINT)
    assert job.ends(130).verdict["evidence"][0].startswith("node2 did not confirm the stop")


@pytest.mark.thorough
def test_another_job_is_not_touched(here):
    other = here.start(here.script(UNRULY)).sees("] up", 2)
    before = here.processes()
    job = here.start("train.py").sees("] up", 2)
    job.signal(signal.SIGINT)
    job.ends(130)
    assert here.processes() == before
    (here / "go").touch()
    other.ends()


@pytest.mark.slow
@pytest.mark.parametrize("command", [["train.py"], ["--no-python", "bash", "-c", "python train.py; true"]])
def test_ranks_get_their_grace(here, command):
    here.script(CHECKPOINTS.replace('wait_for("saved")', "time.sleep(6)"))
    job = here.start("--nproc-per-node", 2, *command).sees("] up", 2)
    job.signal(signal.SIGTERM)
    assert job.ends(143).out.count("saved") == 2


@pytest.mark.parametrize(("grace", "interrupts"), [("1h", 2), ("1s", 1)])
def test_the_grace_ends_or_a_second_ctrl_c_ends_it(here, grace, interrupts):
    job = here.start("--grace", grace, here.script(CHECKPOINTS))
    for cue in ("] up", "saving")[:interrupts]:
        job.sees(cue).signal(signal.SIGINT)
    assert job.ends(130).report["ranks"][0]["returncode"] == -9
    here.assert_clean()


def test_a_failure_does_not_cost_the_grace_period_where_nobody_saves(here):
    here.script("if RANK: wait_for('0'); sys.exit(3)\ntouch('0'); time.sleep(9999)")
    job = here.launch("--nproc-per-node", 2, "--grace", "1h", "train.py", status=3)
    assert job.report["ranks"][0]["returncode"] == -15


def test_a_process_that_cannot_be_killed_is_reported(hosts):
    lab = hosts(1)
    group = f"/sys/fs/cgroup/freezer/{lab.name}"
    if not os.path.isdir("/sys/fs/cgroup/freezer"):
        pytest.skip("only the freezer of cgroup v1 makes a process outlast SIGKILL")
    job = lab.start(
        "--hosts", "node1:1", "--grace", 1, lab.script("print('pid', os.getpid(), 'up'); time.sleep(999)")
    ).sees(" up")
    subprocess.run(
        f"mkdir {group}; cd {group}; echo {lab.rank_pid(0)} >cgroup.procs; echo FROZEN >freezer.state", shell=True
    )
    try:
        job.signal(signal.SIGTERM)
        assert f"on node1, pid {job.out.split()[2]} cannot be killed" in job.ends(143).verdict["evidence"][0]
    finally:
        subprocess.run(f"echo THAWED >{group}/freezer.state", shell=True)
        wait_until(lambda: not subprocess.run(["rmdir", group], capture_output=True).returncode, "the cgroup to empty")


def test_nohup_survives_a_hangup(here):
    job = here.spawn("nohup", LAUNCH, here.script("signal.signal(10, lambda *_: touch('go'))\n" + IDLE)).sees("] up")
    job.signal(signal.SIGHUP)
    job.signal(signal.SIGUSR1)
    assert "done" in job.ends().out


@pytest.mark.parametrize("number", [signal.SIGUSR1, signal.SIGUSR2])
def test_a_signal_to_checkpoint_spares_a_rank_whose_python_is_shutting_down(here, number):
    here.script(f"""
        class SlowToClose:
            def __del__(self): print('up'); wait_for('go'); print('closed')
        signal.signal({number.value}, lambda *_: touch('go'))
        if RANK == 0: kept = SlowToClose()
        else: print('up'); wait_for('go')
    """)
    job = here.start("--nproc-per-node", 2, "train.py").sees("] up", 2)
    job.signal(number)
    assert "closed" in job.ends().out


def test_a_reader_that_leaves(here):
    here.script("while True: print('line')")
    job = here.spawn(
        "bash", "-c", "launch --quiet --nproc-per-node 2 train.py | head -n 1; exit ${PIPESTATUS[0]}"
    ).ends(141)
    assert (job.out.count("\n"), job.err) == (1, "")
    here.assert_clean()


def test_user_signals_reach_each_rank_once(hosts):
    lab = hosts(2)
    lab.script(
        "for n in (10, 12): signal.signal(n, lambda n, _: print('got', n))\nsubprocess.Popen(['sleep', '999'])\n" + IDLE
    )
    job = lab.start("--hosts", "node[1-2]:2", "train.py").sees("] up", 4)
    for number in (10, 12):
        job.signal(number)
        job.sees(f"got {number}", 4)
    assert list(lab.processes().values()).count("sleep 999 ") == 4
    (lab / "go").touch()
    assert job.ends().out.count("got") == 8


def test_a_short_outage_loses_nothing(hosts):
    lab = hosts(2)
    lab.script("print('up'); wait_for('cut')\nfor n in range(200): print(n); time.sleep(0.01)\ntouch(f'printed{RANK}')")
    job = lab.start("--hosts", "node[1-2]", "train.py").sees("] up", 2)
    lab.control("cut", "node2")
    (lab / "cut").touch()
    wait_until((lab / "printed1").exists)
    lab.control("heal", "node2")
    assert [line for line in job.ends().out.splitlines() if "node2" in line][1:] == [
        f"[node2:1] {n}" for n in range(200)
    ]


OUTLAST = "print('up'); wait_for('held'); time.sleep(5); touch(f'outlasted{RANK}'); wait_for('go')"


@pytest.mark.parametrize("transport", ["ssh", "fabric"])
def test_ctrl_z_for_longer_than_the_node_timeout(hosts, transport):
    lab = hosts(1)
    job = lab.start("--hosts", "node1:1", "--node-timeout", 3, "--transport", transport, lab.script(OUTLAST)).sees(
        "] up"
    )
    job.signal(signal.SIGTSTP)
    wait_until(lambda: state_of(job.pid) == "T", "it to stop")
    (lab / "held").touch()
    wait_until((lab / "outlasted0").exists)
    job.signal(signal.SIGCONT)
    job.popen.send_signal(signal.SIGCONT)  # nsenter stops when its child does
    (lab / "go").touch()
    assert job.ends().report["ok"]


def peak_memory(pid):
    return int(proc(pid, "status").partition("VmHWM:")[2].split()[0]) << 10


@pytest.mark.slow
def test_a_blocked_reader_costs_no_job_no_line_and_no_memory(here):
    here.script("if RANK: print('x' * 99, end='\\n' + ('x' * 99 + '\\n') * 1_499_999)\ntouch('held')\n" + OUTLAST)
    job = here.start(
        "--nproc-per-node", 2, "--node-timeout", 3, "--hang-timeout", 4, "train.py", stdout=subprocess.PIPE
    )
    wait_until((here / "outlasted0").exists, lambda: str(job))
    assert max(peak_memory(job.pid), peak_memory(parent_of(here.rank_pid(0)))) < 70 << 20
    lines = 0
    while lines < 1_500_002:
        lines += job.popen.stdout.read1().count(b"\n")
    job.signal(signal.SIGINT)
    assert job.ends(130).verdict["kind"] == "interrupted"


def test_a_stop_does_not_wait_for_a_blocked_reader(here):
    here.script("print('x\\n' * 99999); touch('up')\nwhile True: print('x' * 9999)")
    job = here.start("train.py", stdout=subprocess.PIPE)
    wait_until((here / "up").exists)
    job.signal(signal.SIGTERM)
    assert "stopped by SIGTERM" in job.ends(143).err
    here.assert_clean()


@pytest.mark.slow
def test_a_line_of_a_gigabyte(here):
    here.script("for _ in range(1024): os.write(1, b'x' * (1 << 20))\ntouch('written'); wait_for('go')")
    job = here.spawn("bash", "-c", 'launch --report "$0" --no-prefix train.py | tr -d "\\n" | wc -c', REPORT)
    wait_until((here / "written").exists)
    [launcher] = [pid for pid in children_of(job.pid) if "launch" in proc(pid, "cmdline")]
    assert peak_memory(launcher) < 150 << 20
    (here / "go").touch()
    assert int(job.ends().out) == 1 << 30


def test_a_full_log_disk(hosts):
    lab = hosts(1)
    lab.sh("head", "mkdir full; mount -t tmpfs -o size=64k none full")
    lab.script("print('x\\n' * 99999); print('end', file=sys.stderr)")
    job = lab.spawn(
        "bash", "-c", "launch --log-dir full train.py >full/out", env={"XDG_STATE_HOME": str(lab / "full")}
    ).ends()
    assert job.err.count("its logs will have gaps") == 1
    assert "] end" in job.err


@pytest.mark.parametrize(
    ("junk", "message"), [(r"junk junk junk", "malformed frame"), (r"\1\0\0\0\0\177\0\0\0", "oversized frame")]
)
def test_a_bad_frame_ends_the_link_with_a_clear_error(hosts, junk, message):
    lab = hosts(1)
    job = lab.start("--hosts", "node1:1", lab.script(IDLE)).sees("] up")
    subprocess.run(["bash", "-c", f"printf '{junk}' >/proc/{parent_of(lab.rank_pid(0))}/fd/5"], check=True)
    assert message in job.ends(125).verdict["summary"]
    lab.assert_clean()


SHARES_BY_FILES = """
    import torch
    torch.multiprocessing.set_sharing_strategy("file_system")
    batches = iter(torch.utils.data.DataLoader([torch.ones(1 << 18)] * 400, batch_size=4, num_workers=1))
    held = next(batches)
"""
SHARES_A_BLOCK = """
    from multiprocessing import shared_memory
    held = shared_memory.SharedMemory(create=True, size=1 << 20)
    signal.signal(15, signal.SIG_IGN)
"""


@pytest.mark.parametrize("ending", ["failure", "agent-killed"])
@pytest.mark.parametrize(
    "sharing",
    [pytest.param(SHARES_BY_FILES, marks=pytest.mark.torch), SHARES_A_BLOCK],
    ids=["torch", "multiprocessing"],
)
def test_those_that_clear_dev_shm_get_to_do_so(hosts, sharing, ending):
    lab = hosts(1)
    lab.script(sharing + "    print('up'); wait_for('go' if RANK else 'never'); raise ValueError")
    job = lab.start("--hosts", "node1:2", "--grace", 2, "train.py").sees("] up", 2)
    assert lab.sh("node1", "ls /dev/shm")
    (lab / "go").touch() if ending == "failure" else os.kill(parent_of(lab.rank_pid(0)), signal.SIGKILL)
    job.ends(1 if ending == "failure" else 125)
    lab.assert_clean()
    assert lab.sh("node1", "ls /dev/shm") == ""


@pytest.mark.slow
def test_one_that_only_looks_as_if_it_cleared_dev_shm_is_ended_too(here):
    here.script("subprocess.Popen(['./torch_shm_manager', '999'])")
    (here / "torch_shm_manager").symlink_to("/bin/sleep")
    assert here.launch("train.py").report["ok"]
    here.assert_clean()
