"""Verdicts on jobs that really fail."""

import signal

import pytest
from faults import FAULTS, inject, memory_cgroup, oom_counter, start_in_cgroup
from samples import IDLE

MAP = """
    import mmap
    def mapped(path, size):
        with open(path, "w+b") as file:
            file.truncate(size)
            return mmap.mmap(file.fileno(), size)
"""


@pytest.mark.torch
@pytest.mark.slow
@pytest.mark.parametrize("name", FAULTS)
def test_real_faults_in_a_ddp_job(hosts, name):
    lab = hosts(2)
    job = inject(lab, name, rank=3)
    assert {rank["role"] for rank in job.report["ranks"][:3]} <= {"victim", "stopped"}
    lab.write("saved.log", job.err)
    assert f'"kind": "{FAULTS[name].kind}"' in lab.command("explain", "--json", "saved.log").out


@pytest.mark.parametrize(
    ("script", "status", "kind", "mentions"),
    [
        ("sys.exit(3)", 3, "exit-code", "status 3"),
        ("sys.exit('no config given')", 1, "exit-code", "no config given"),
        ("os._exit(4)", 4, "exit-code", "status 4"),
        ("def f(:", 1, "python-exception", "SyntaxError"),
        ("import nosuch", 1, "missing-module", "nosuch"),
        ("class boom(Exception): pass\nraise boom('a\\nb')", 1, "python-exception", "raised boom: a"),
        ("try: 1 / 0\nexcept Exception as e: raise RuntimeError('step') from e", 1, "python-exception", "ZeroDivision"),
        ("try: {}[1]\nexcept KeyError: open('nosuch')", 1, "missing-file", "nosuch"),
        ("try: 1 / 0\nexcept Exception: sys.exit(7)", 7, "python-exception", "ZeroDivisionError"),
        ("class A:\n def __del__(s): open('nosuch')\na = A()\n1 / 0", 1, "python-exception", "ZeroDivisionError"),
        ("print('RuntimeError: CUDA out of memory', file=sys.stderr)\n1 / 0", 1, "python-exception", "ZeroDivision"),
        ("print('warning: CUDA out of memory, retrying', file=sys.stderr)\nsys.exit(3)", 3, "exit-code", "status 3"),
        (
            "import threading; threading.Thread(target=time.sleep, args=[999]).start(); 1 / 0",
            1,
            "python-exception",
            "Zero",
        ),
        (
            "import argparse; argparse.ArgumentParser().parse_args(['--local_rank=0'])",
            2,
            "local-rank-argument",
            "unrecog",
        ),
        ("import pdb; pdb.set_trace()\npass", 1, "breakpoint", "--debug-rank"),
        ("os.abort()", 134, "native-crash", "train.py:6"),
        ("os.kill(os.getpid(), signal.SIGILL)", 132, "illegal-instruction", "SIGILL"),
        ("os.kill(os.getpid(), signal.SIGFPE)", 136, "native-crash", "SIGFPE"),
        ("os.kill(os.getpid(), signal.SIGTERM)", 143, "killed", "SIGTERM"),
        ("raise RuntimeError('Forked process exited with status -7')", 1, "sigbus", "--prepare-dir"),
        ("subprocess.run('kill -11 $$', shell=True, check=True)", 1, "native-crash", "child process killed by SIGSEGV"),
    ],
)
def test_causes(here, script, status, kind, mentions):
    job = here.launch("--grace", 3, here.script(script), status=status)
    assert (job.verdict["kind"], job.verdict["rank"]) == (kind, 0)
    assert mentions in job.err[job.err.rindex("launch: ") :]


def test_a_missing_module_to_run(here):
    assert here.launch("-m", "nosuch", status=1).verdict["kind"] == "missing-module"


def test_equal_failures_fold(hosts):
    lab = hosts(4)
    together = "touch(str(RANK))\nfor n in range(8): wait_for(str(n))\n"
    job = lab.launch("--hosts", "node[1-4]:2", lab.script(together + "raise ValueError(RANK)"), status=1)
    assert job.verdict["summary"] == "all 8 ranks raised ValueError: 0"
    assert job.verdict["ranks"] == list(range(8))
    lab.sh("head", "rm [0-7]")
    lab.script(together + "open('index') if RANK > 1 else time.sleep(999)")
    verdict = lab.launch("--hosts", "node[1-4]:2", "train.py", status=1).verdict
    assert "every host but node1" in verdict["summary"]
    assert "only node1 was spared" in verdict["evidence"][-1]


def test_a_victim_alone_is_not_blamed(here):
    here.script("raise RuntimeError('Connection closed by peer [10.0.0.1]:1')")
    verdict = here.launch("--nproc-per-node", 2, "train.py", status=1).verdict
    assert (verdict["kind"], verdict["rank"], verdict["measured"]) == ("peer-lost", None, False)
    assert here.launch("--prepare", "train.py", "train.py", status=1).verdict["summary"].startswith("preprocessing on")


def test_a_hidden_rank_and_a_record_file_still_count(here):
    record = "json.dump({'message': {'extraInfo': {'py_callstack': 'OSError: Too many open files'}}}, file)"
    here.script(
        f"if RANK:\n with open(os.environ['TORCHELASTIC_ERROR_FILE'], 'w') as file: {record}\n print(1); os._exit(5)"
    )
    job = here.launch("--nproc-per-node", 2, "--show-ranks", 0, "train.py", status=5)
    assert (job.verdict["kind"], job.verdict["rank"], job.out) == ("open-files-limit", 1, "")


def test_behind_a_shell_wrapper(here):
    here.write("wrap.sh", "#!/bin/bash\npython train.py\nexit $?", executable=True)
    for script, status, kind in (("os.kill(os.getpid(), 7)", 135, "sigbus"), ("import nosuch", 1, "missing-module")):
        here.script(script)
        assert here.launch("--no-python", "./wrap.sh", status=status).verdict["kind"] == kind


def test_a_failed_native_check_shows_its_useful_frames(here):
    lines = ["F20240102 10:00:01.0 41 meta.cpp:77] Check failed: axis < rank", "    @ 0x1 google::LogMessage::Fail()"]
    here.script(
        f"print(*{[*lines, '    @ 0x2 lib::Dim()', '    @ 0x3 _PyEval_Eval']}, sep='\\n', file=sys.stderr); os.abort()"
    )
    assert here.launch("train.py", status=134).verdict["evidence"] == [lines[0], "in lib::Dim()"]


@pytest.mark.thorough
def test_a_crash_dump_follows_the_last_output_in_whole_lines(here):
    here.script("for n in range(3000): os.write(2, b'line %d\\n' % n)\nos.write(2, b'unfinished'); os.abort()")
    for _ in range(5):
        lines = here.launch("--no-prefix", "train.py", status=134).err.splitlines()[1:]
        assert lines[:3002] == [*(f"line {n}" for n in range(3000)), "unfinished", "Fatal Python error: Aborted"]


@pytest.mark.thorough
def test_steps_printed_just_before_an_error_do_not_count_as_surviving_it(here):
    here.script("""
        for n in range(3000): os.write(1, b"step %d\\n" % n)
        os.write(2, b"ERROR: No space left on device\\n")
        sys.exit(1)
    """)
    assert {here.launch("train.py", status=1).verdict["kind"] for _ in range(5)} == {"disk-full"}


def test_sigkill_from_outside_is_not_called_oom(here):
    with oom_counter(exclusive=False):
        verdict = here.launch(here.script("os.kill(os.getpid(), 9)"), status=137).verdict
    assert verdict["kind"] == "killed"


@pytest.mark.cluster
@pytest.mark.parametrize("command", [["train.py"], ["--no-python", "bash", "-c", "python train.py; exit $?"]])
def test_an_oom_kill_by_the_cgroups_own_counter(here, command):
    here.script("hoard = [b'x' * (16 << 20) for _ in range(99)]")
    with memory_cgroup(200 << 20) as procs:
        job = start_in_cgroup(here, procs, *command).ends(137)
    assert "by the job's cgroup, whose limit is 200 MiB" in job.err


@pytest.mark.parametrize(
    ("script", "status", "kind"),
    [
        ("mapped('/mnt/x', 64 << 20).write(bytes(64 << 20))", 135, "disk-full"),
        ("import faulthandler; faulthandler.enable(); v = mapped('x', 9999); os.truncate('x', 0); v[-1]", 135,
         "sigbus-mapped-file"),
        ("v = mapped('x', 9999); os.truncate('x', 0); touch('y'); os.rename('y', 'x'); v[-1]", 135,
         "sigbus-mapped-file"),
        ("signal.signal(7, signal.SIG_DFL); mapped('/dev/shm/x', 64 << 20).write(bytes(64 << 20))", 135, "shm-full"),
        ("if not os.fork(): v = mapped('/dev/shm/x', 64 << 20); os.unlink('/dev/shm/x'); v.write(bytes(64 << 20))\n"
         "    raise RuntimeError(f'Forked process exited with status -{os.wait()[1] & 127}')", 1, "shm-full"),
        ("subprocess.run('head -c 20m /dev/zero >/dev/shm/other', shell=True); os.kill(os.getpid(), 7)", 135, "sigbus"),
        ("if sys.argv[1:]: mapped('/dev/shm/x', 64 << 20).write(bytes(64 << 20))\n"
         "    subprocess.run([sys.executable, __file__, 'child'], check=True)", 1, "shm-full"),
    ],
    ids=["disk", "own-faulthandler", "replaced", "no-handler", "forked-child", "shm-is-innocent", "new-program"],
)  # fmt: skip
def test_sigbus_is_measured(hosts, script, status, kind):
    lab = hosts(1)
    lab.control("shm", "node1", "16m")
    lab.sh("node1", "mount -t tmpfs -o size=4m none /mnt")
    verdict = lab.launch("--hosts", "node1:1", lab.script(MAP + "    " + script), status=status).verdict
    assert (verdict["kind"], verdict["measured"]) == (kind, kind != "sigbus")


@pytest.mark.torch
@pytest.mark.parametrize(
    ("work", "kind"),
    [
        ("v = mapped('x', 9999); os.truncate('x', 0); return v[-1]", "sigbus-mapped-file"),
        ("return torch.utils.data.default_collate([torch.ones(16 << 20)])", "shm-full"),
    ],
)
def test_a_dataloader_workers_sigbus(hosts, work, kind):
    lab = hosts(1)
    lab.control("shm", "node1", "16m")
    loader = "list(torch.utils.data.DataLoader([[1]], num_workers=1, collate_fn=collate))"
    lab.script(f"{MAP}    import torch\n    def collate(_): {work}\n    {loader}")
    verdict = lab.launch("--hosts", "node1:1", "train.py", status=1).verdict
    assert (verdict["kind"], verdict["measured"]) == (kind, True)


def test_a_hang_names_a_stopped_rank_and_may_restart(here):
    # It prints until all are in place, and imports nothing the second time, so that a slow start is no hang.
    here.script(
        f"touch(str(RANK))\nif RANK == 1: os.kill(os.getpid(), {signal.SIGSTOP})\n"
        f"while len({{'0', '1', '2'}} - set(os.listdir())): print('.'); time.sleep(0.1)\n{IDLE}"
    )
    train = here / "train.py"
    train.write_text("import os; os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' or os._exit(0); " + train.read_text())
    [verdict] = here.launch("--nproc-per-node", 3, "--hang-timeout", 3, "--max-restarts", 1, "train.py").report[
        "history"
    ]
    assert (verdict["kind"], verdict["ranks"]) == ("hang", [1])
    assert "ranks 0,2 are in wait_for at train.py:4; rank 1 is stopped by a signal" in verdict["summary"]


@pytest.mark.thorough
def test_silent_preprocessing_does_not_count_towards_a_hang(here):
    here.write("quiet.py", "import time; time.sleep(4.5)")
    assert here.launch("--prepare", "quiet.py", "--hang-timeout", 4, here.script("time.sleep(1)")).report["ok"]


@pytest.mark.thorough
def test_output_from_any_rank_is_no_hang(here):
    here.script("for _ in range(25): RANK or print(end='.'); time.sleep(0.2)")
    assert here.launch("--nproc-per-node", 2, "--hang-timeout", 3, "train.py").report["ok"]


def test_a_script_in_a_folder_called_node_keeps_its_frames(here):
    verdict = here.launch(here.write("node/train.py", "import os\nos.abort()"), status=134).verdict
    assert (verdict["at"], verdict["traceback"].count("File")) == ("train.py:2 in <module>", 1)
