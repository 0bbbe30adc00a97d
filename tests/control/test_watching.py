"""Stalls, slow ranks and the step rate, on real processes."""

import json
import re
import shutil
import subprocess

import pytest
from faults import finish_training, start_training
from harness import LAUNCH, ROOT, wait_until
from soak import soak
from terminal import Terminal

NCCL = """
    import fake_torch, queue
    fake_torch.install(int(os.environ["WORLD_SIZE"]))
    while not fake_torch.hooks and not os.environ.get("UNWATCHED"): time.sleep(0.01)
    class Loss:
        item = queue.SimpleQueue().get  # where a rank waits for its GPU
    def checkpoint(): wait_for("saved")
"""


@pytest.fixture
def nccl(here):
    shutil.copy(ROOT / "tests/support/fake_torch.py", here.path)
    return lambda script: here.script(NCCL + script)


def test_a_rank_that_checkpoints_is_warned_about_and_not_killed(here, nccl):
    script = nccl("""
    fake_torch.all_reduce(4); fake_torch.step()
    if RANK == 0: checkpoint()
    fake_torch.all_reduce(4)
    while not os.path.exists("saved"): time.sleep(0.02)
    while not os.path.exists("done"): fake_torch.step(); time.sleep(0.02)""")
    job = here.start("--nproc-per-node", 3, "--stall-warning", 2, script).sees("The job runs on")
    assert re.search(r"warning: no progress for .*: rank 0 on \S+ holds up the others; .*rank 0 is in", job.err)
    (here / "saved").touch()
    job.sees("training goes on")
    (here / "done").touch()
    seconds = job.ends().report["progress"]["seconds"]
    assert (seconds["stalls"] >= 2, seconds["restarts"]) == (True, 0)
    assert not (here / "nccl-was-read").exists()


def test_nccls_recorder_names_a_mismatch_although_the_cpu_has_run_ahead(here, nccl):
    script = nccl("""
    fake_torch.all_reduce(8)
    fake_torch.all_reduce(9 if RANK == 2 else 8, complete=False)
    for _ in range(300): fake_torch.all_reduce(8, complete=False)
    Loss.item()""")
    verdict = here.launch("--nproc-per-node", 3, "--stall-timeout", 2, script, status=124).verdict
    assert (verdict["kind"], verdict["ranks"], verdict["at"]) == ("collective-mismatch", [2], "train.py:14 in <module>")
    assert "of 9 elements where ranks 0-1 called all_reduce of 8 elements, in collective 2 of" in verdict["summary"]


@pytest.mark.slow
def test_under_nccl_only_a_cause_on_the_cpus_side_is_named(here, nccl):
    script = nccl("""
    def decode(): time.sleep(0.03)
    def wait_for_the_gpu():
        try: Loss.item(timeout=0.03)
        except queue.Empty: pass
    while not os.path.exists("done"):
        decode() if RANK == 1 else wait_for_the_gpu()
        wait_for_the_gpu(); fake_torch.step()""")
    job = here.start("--nproc-per-node", 2, script).sees("is slow")
    top = json.loads(here.command("top", "--json").out)
    assert [(each["rank"], each["at"]) for each in top["slow"]] == [(1, "train.py:13 in decode")]
    assert [rank["waiting"] for rank in top["ranks"]] == [None, None]
    (here / "done").touch()
    assert job.ends().err.count("slow") == 1


@pytest.mark.parametrize(("options", "status"), [((), 0), (("--no-watch", "--env", "UNWATCHED=1"), 124)])
def test_hang_timeout_spares_a_silent_job_that_steps(here, nccl, options, status):
    job = here.launch(
        "--hang-timeout", 3, *options, nccl("    for _ in range(50): fake_torch.step(); time.sleep(0.1)"), status=status
    )
    assert job.report["progress"]["steps"] == (None if status else 50)
    assert status or re.search(r"finished in .*: 50 steps at [\d.]+/s; (start-up .*, )?training", job.err)


def test_collectives_without_steps_or_output_are_no_stall(here, nccl):
    script = nccl("    while True: fake_torch.all_reduce(4); time.sleep(0.1)")
    job = here.launch("--nproc-per-node", 2, "--hang-timeout", 5, script, status=124)
    assert ("collectives went on" in job.err, "training goes on" in job.err) == (True, False)
    assert job.report["progress"]["seconds"]["stalls"] == 0


def test_two_optimizers_make_one_step_and_attempts_add_up(here, nccl):
    script = nccl(
        "    for _ in range(7): fake_torch.forward(); fake_torch.step(Loss); fake_torch.step()\n    exit(ATTEMPT == 0)"
    )
    job = here.launch("--max-restarts", 1, script)
    progress, total = job.report["progress"], re.search(r"finished in (.*?):", job.err)[1]
    assert float(total.removesuffix(" s")) == pytest.approx(sum(progress["seconds"].values()), rel=0.1, abs=0.1)
    assert (progress["steps"], progress["slow"], progress["seconds"]["restarts"] > 0) == (14, [], True)


def test_a_torch_in_which_every_call_fails(here):
    here.script("""
        class Broken:
            def __getattr__(self, name): raise RuntimeError(name)
        for name in ("", "._C._distributed_c10d", ".distributed.distributed_c10d", ".optim.optimizer", ".cuda"):
            sys.modules["torch" + name] = Broken()
        print("up"); wait_for("go")
        for name in [name for name in sys.modules if name.startswith("torch")]: del sys.modules[name]
    """)
    job = here.start("train.py").sees("up")
    assert "in wait_for" in here.command("stacks").out
    (here / "go").touch()
    assert (job.ends().report["progress"]["steps"], job.err.count("\n")) == (None, 2)


def test_progress_by_a_pattern_in_a_job_of_any_kind(here):
    program = r"for n in 1 2 3; do printf '\033[1mbatch\033[0m %s\r' $n; done; while :; do echo alive; sleep 0.1; done"
    options = ("--progress", r"^batch \d", "--stall-timeout", 2, "--no-python")
    verdict = here.launch(*options, "sh", "-c", program, status=124).verdict
    assert (verdict["kind"], verdict["summary"].partition(":")[0]) == ("hang", "no rank made progress for 2 s")


def test_a_job_that_shows_no_progress_is_told_so_and_runs_on(here):
    job = here.start("--stall-timeout", 1, here.script("wait_for('go')")).sees("so no stall can be noticed")
    (here / "go").touch()
    assert job.ends().err.count("warning") == 1


def test_a_reader_that_is_behind_is_no_stall(here):
    here.script("for _ in range(300): print('step', 'x' * 100_000)")
    shell = "set -o pipefail; launch --progress ^step --stall-timeout 2 train.py | (sleep 5; wc -l)"
    assert here.spawn("bash", "-c", shell).ends().out == "300\n"


@pytest.mark.parametrize("then", ["time.sleep(999)", "sys.exit(0)"])
def test_fail_on(here, then):
    here.script(f"RANK or time.sleep(999)\nprint('loss: nan', end='\\n' * {'sleep' in then})\n{then}")
    job = here.launch("--nproc-per-node", 2, "--fail-on", "loss: (nan|inf)$", "train.py", status=1)
    assert (job.verdict["kind"], job.verdict["ranks"]) == ("fail-on", [1])
    assert job.verdict["summary"].endswith("--fail-on matches: loss: nan")


@pytest.mark.parametrize(("options", "status"), [(("--fail-on",), 1), (("--stall-timeout", 1, "--progress"), 124)])
def test_the_frame_that_a_bar_hangs_on_is_searched(here, options, status):
    here.script(r"print('\r1/9\r2/9 loss: nan', end='', flush=True); time.sleep(999)")
    here.launch(*options, "nan$", "train.py", status=status)


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["loss("], "missing )"),
        (["nan|"], "an empty line"),
        (["[[:digit:]]"], r"\d for"),
        (["a", "--fail-on=b"], "|"),
    ],
)
def test_a_bad_pattern(here, words, says):
    [line] = here.command("--fail-on", *words, here.script(""), status=2).err.splitlines()
    assert says in line


def test_top_on_a_terminal_in_a_pipe_and_with_gpus(here, nccl):
    tool = '#!/bin/sh\ncase $1 in -L) echo "GPU 0: X (UUID: GPU-a)";; *utilization*) echo "GPU-a, 87, 2048";; esac'
    here.write("bin/nvidia-smi", tool, executable=True)
    script = nccl("    while not os.path.exists('done'): fake_torch.step(); time.sleep(0.01)")
    job = here.start(script, env={"PATH": f"{here / 'bin'}:{here.env['PATH']}"}).sees("starting")
    terminal = Terminal(here, LAUNCH, "top").shows("/s").shows("87%, 2 GiB")
    first = terminal.rows[1:2]
    wait_until(lambda: terminal.rows[1:2] not in (first, []), "a redraw")
    assert re.search(r"step \d+ at .*\n\nrank +host +step.*\n0 .*train.py:\d+ in <module>\n$", here.command("top").out)
    (here / "done").touch()
    job.ends()
    assert [row.split()[0] for row in terminal.ends().rows if not row.startswith("0 ")] == [
        "launch:",
        "run",
        "rank",
        "launch:",
    ]
    assert re.fullmatch(r"run \S+: succeeded, step \d+ at .*\n", here.command("top").out)


@pytest.mark.torch
@pytest.mark.slow
def test_a_slow_rank_in_a_ddp_job(hosts):
    lab = hosts(2)
    job = start_training(lab, slow=2).sees("is slow", timeout=200)
    top = json.loads(lab.command("top", "--json").out)
    assert min(top["ranks"], key=lambda rank: rank["waiting"])["rank"] == 2
    finish_training(lab, job, slow=2)


@pytest.mark.torch
@pytest.mark.slow
def test_a_soak(here):
    assert soak(here, 20_000)["reads of the recorder's status"] > 0


@pytest.mark.torch
@pytest.mark.slow
def test_a_torch_without_gloos_recorder_says_less(here):
    python = subprocess.run([ROOT / "scripts/old-torch"], capture_output=True, text=True).stdout.strip()
    if not python:
        pytest.skip("it needs scripts/old-torch --install")
    here.script("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        def load_shard(): time.sleep(999)
        for _ in range(30): model(torch.ones(4)).sum().backward(); optimizer.step()
        load_shard() if RANK else dist.barrier()
    """)
    options = ("--python", python, "--preload", "torch,torch._dynamo", "--nproc-per-node", 2, "--stall-timeout", 5)
    job = here.launch(*options, "train.py", status=124)
    assert (job.verdict["kind"], job.verdict["ranks"], job.report["progress"]["steps"]) == ("hang", [1], 30)


@pytest.mark.torch
@pytest.mark.slow
def test_a_collective_that_has_completed_is_no_mismatch(here):
    """One rank views a broadcast as bytes. Much later, all wait, for a thread."""
    here.script("""
        import threading, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        side, data = dist.new_group(), torch.ones(8, dtype=torch.int32)
        dist.broadcast(data.view(torch.uint8) if RANK else data, 0)
        if RANK: dist.recv(torch.ones(1), 0, group=side)
        else: threading.Thread(target=lambda: (wait_for("go"), dist.send(torch.ones(1), 1, group=side))).start()
        dist.barrier()
    """)
    job = here.start("--nproc-per-node", 2, "--stall-warning", 12, "train.py").sees("no progress for ")
    (here / "go").touch()
    assert "disagree" not in job.ends().err
    assert "called broadcast" not in job.err


@pytest.mark.torch
@pytest.mark.slow
def test_a_script_may_catch_the_time_out_of_a_mismatch(here):
    here.script("""
        import datetime, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        group = dist.new_group(timeout=datetime.timedelta(seconds=20))
        dist.all_reduce(torch.ones(4), group=group)
        try: dist.barrier(group=group) if RANK else dist.broadcast(torch.ones(4), 1, group=group)
        except RuntimeError: print("recovered")
        dist.all_reduce(torch.ones(4))
    """)
    job = here.launch("--nproc-per-node", 2, "train.py")
    assert job.out.count("recovered") == 2
    assert "the ranks disagree on collective 2 of group" in job.err
