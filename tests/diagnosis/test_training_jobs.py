"""Real jobs that train wrongly, and healthy ones that look like them."""

import sys

import pytest
from training_cases import CASES, PLAIN, check_findings, start

pytestmark = pytest.mark.torch
QUICK = ("--preload", "torch,torch._dynamo")
# These go through each probe, and each way in which one could disturb the compiler.
COMPARED = ["PastTheWrapper", "Sharded", "Scaled", "Augmented", "WorkersShare", "Compiled", "CompilesTheWholeStep"]


@pytest.mark.parametrize("name", CASES)
def test_a_job_in_plain_torch(here, name):
    job = start(here, name, *QUICK).ends()
    check_findings(job, name)
    if name in COMPARED:
        unwatched = start(here, name, *QUICK, "--no-watch").ends()
        assert job.said() == unwatched.said() != {}  # the weights, the random state and the compiled graphs
        assert unwatched.report["findings"] == []


NAN = "NaN since step 15, and it began in the loss of rank 1"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "expected"),
    [
        ("trainer", {"same-batches": "self.accelerator.prepare(loader)", "not-finite": NAN}),
        ("accelerate", {"replicas-differ": "accelerator.prepare() returns", "same-order": "set_epoch"}),
        ("lightning", {"same-batches": "use_distributed_sampler", "not-finite": NAN}),
        ("deepspeed 2", {"same-batches": "DistributedSampler", "not-finite": "NaN since step 15"}),
        ("deepspeed 3", {"same-batches": "DistributedSampler", "not-finite": "NaN since step 15"}),
    ],
)
def test_a_job_under_a_framework(here, case, expected):
    job = here.launch("--nproc-per-node", 2, "--verbose", PLAIN.with_name("frameworks.py"), *case.split())
    found = {each["kind"]: each for each in job.report["findings"]}
    assert found.keys() == expected.keys(), str(job)
    for kind, words in expected.items():
        assert words in " ".join([found[kind]["summary"], *found[kind]["advice"]])
        assert found[kind]["at"].startswith("frameworks.py:")
    assert "a probe failed" not in job.err
    assert case != "deepspeed 3" or job.report["progress"]["steps"] == 14  # it has two groups, and skips the rest


def test_on_two_hosts_only_the_odd_rank_is_named(hosts):
    lab = hosts(2)
    job = lab.launch("--hosts", "node[1-2]:2", *QUICK, PLAIN, "SchedulerInOneRank")
    [finding] = job.report["findings"]
    assert (finding["ranks"], finding["measured"]) == ([0], True)
    assert "rank 0 has lr=0.0025, and rank 1 has lr=0.01" in finding["evidence"]


def test_the_probes_leave_no_frame_in_a_traceback_or_a_warning(here):
    here.script("""
        import torch, traceback, warnings
        class Short(torch.utils.data.IterableDataset):
            def __len__(self): return 1
            def __iter__(self): yield 1; yield 2; warnings.warn("mine", stacklevel=5); raise KeyError
        model = torch.nn.Linear(1, 2)
        optimizer, loader = torch.optim.SGD(model.parameters()), torch.utils.data.DataLoader(Short())
        for mistake in (lambda: list(loader), lambda: model(torch.ones(1)).backward(), lambda: model(torch.ones(5))):
            model(torch.ones(1)).sum().backward(); optimizer.step()
            try: mistake()
            except Exception: print(traceback.format_exc().replace(hex(id(loader.dataset)), ""))
    """)
    plain = here.spawn(sys.executable, "train.py").ends()
    job = here.launch("--quiet", "--no-prefix", "train.py")
    assert plain.out.count("Traceback") == 3
    assert job.out == plain.out
    assert [line.partition(" UserWarning")[0] for line in job.err.splitlines()] == [
        line.partition(" UserWarning")[0] for line in plain.err.splitlines()
    ]


def test_the_probes_keep_no_tensor_alive(here):
    here.script("""
        import gc, torch, weakref
        torch.distributed.init_process_group("gloo")
        def train():
            model = torch.nn.Sequential(torch.nn.Linear(2, 2))
            optimizer, data = torch.optim.SGD(model.parameters()), torch.randn(32, 2)
            model[0].weight.optimizer = optimizer  # a cycle, as hooks on gradients make
            for batch in torch.utils.data.DataLoader(data, 8, shuffle=True):
                (loss := model(batch).sum()).backward(); optimizer.step()
                assert not any(map(weakref.getweakrefs, model.parameters()))  # or swap_tensors would raise
            return [*map(weakref.ref, (model, optimizer, data, batch, loss, *model.parameters()))]
        held = train(); gc.collect()
        print(json.dumps([each() is not None for each in held]))
    """)
    assert here.launch("--nproc-per-node", 2, *QUICK, "train.py").said() == {0: [False] * 7, 1: [False] * 7}


def test_what_a_signal_handler_raises_in_a_probe_reaches_the_script(here):
    here.script("""
        import torch
        class Preempted(Exception): pass
        def leave(*_): raise Preempted
        signal.signal(signal.SIGUSR1, leave)
        probe = next(module for name, module in sys.modules.items() if name.endswith("probes.finite")).FiniteProbe
        probe.after_a_turn = lambda *_: signal.raise_signal(signal.SIGUSR1)
        try: torch.optim.SGD([torch.ones(1, requires_grad=True)]).step()
        except Preempted: print("saved")
    """)
    assert here.launch("--no-prefix", *QUICK, "train.py").out == "saved\n"


def test_a_probe_that_raises_is_turned_off_and_the_others_go_on(here):
    here.script(f"""
        import runpy, torch
        probe = next(module for name, module in sys.modules.items() if name.endswith("probes.replicas")).ReplicaProbe
        probe.before_a_turn = lambda *_: 1 / 0
        sys.argv[1:] = ["NoSetEpoch"]
        runpy.run_path({str(PLAIN)!r}, run_name="__main__")
    """)
    job = here.launch("--nproc-per-node", 2, "--verbose", *QUICK, "train.py")
    assert "ReplicaProbe is off, after before_a_turn: ZeroDivisionError" in job.err
    assert [each["kind"] for each in job.report["findings"]] == ["same-order"]
