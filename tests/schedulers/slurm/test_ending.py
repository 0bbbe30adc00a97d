"""How a job ends under Slurm: the state machine against a simulated Slurm, in chosen and in seeded orders of events."""

import math
import random
import signal

import pytest
from slurm_world import SlurmWorld

from launcher.schedulers.slurm import client
from launcher.schedulers.slurm.job_state import JobState, parse
from launcher.schedulers.slurm.reasons import Answer, reason_for_ending

ON_TERM = {"requeue": True, "requeue_signal": "TERM"}


def world_with(*events, **settings):
    """The events come 10 s apart, from the job's 100th second on."""
    world = SlurmWorld(**settings)
    for number, event in enumerate(events):
        world.at(100 + 10 * number, getattr(world, event))
    return world


@pytest.mark.parametrize(
    ("events", "settings", "kind", "requeued_by"),
    [
        (["scancel"], {}, "cancelled", []),
        (["scancel"], {"requeue": True}, "cancelled", []),
        (["scancel"], ON_TERM, "cancelled", []),
        (["kill_the_launcher"], {}, "interrupted", []),
        (["kill_the_launcher"], {"requeue": True}, "interrupted", []),
        (["signal_the_batch_script"], {}, "interrupted", []),
        (["signal_the_batch_script"], ON_TERM | {"saving": 60}, "requeued", ["launch"]),
        (["signal_the_batch_script", "scancel"], ON_TERM | {"saving": 20}, "cancelled", []),
        (["scontrol_requeue"], {"requeue": True}, "requeued", ["the user"]),
        ([], {}, "time-limit", []),
        ([], {"requeue": True, "saving": 90}, "requeued", ["launch"]),
        ([], {"requeue": True, "requeues": 10}, "time-limit", []),
        (["pre_empt"], {}, "preempted", []),
        (["pre_empt"], {"requeue_mode": True}, "preempted", ["Slurm"]),
        (["pre_empt"], {"grace_time": 300, "saving": 200}, "preempted", []),
        (["pre_empt"], {"grace_time": 300, "saving": 200, "requeue": True}, "requeued", ["launch"]),
        (["pre_empt"], {"grace_time": 300, "saving": 200, "latency": 2, **ON_TERM}, "requeued", ["launch"]),
        (["pre_empt"], {"grace_time": 60, "requeue": True, "requeue_mode": True}, "requeued", ["launch"]),
        (["pre_empt"], {"grace_time": 60, "requeue": True, "requeue_mode": True, "is_new": True},
         "requeued", ["Slurm"]),
        (["pre_empt", "scancel"], {"grace_time": 60, "saving": 20, "requeue": True}, "cancelled", []),
        (["pre_empt", "launch_stop"], {"grace_time": 60, "saving": 20, "requeue": True, "requeue_mode": True,
                                       "is_new": True}, "interrupted", []),
    ],
)  # fmt: skip
def test_the_ranks_save_and_the_verdict_says_why_it_ended(events, settings, kind, requeued_by):
    world = world_with(*events, **settings)
    assert world.run().kind == kind
    assert world.has_saved
    assert world.requeued_by == requeued_by
    assert world.said_to_run_again == bool(requeued_by)


@pytest.mark.parametrize("options", [{}, ON_TERM], ids=["plain", "requeue"])
@pytest.mark.parametrize("event", ["kill_the_launcher", "signal_the_batch_script", "pre_empt"])
def test_a_controller_that_hangs_has_no_effect_on_the_ranks(options, event):
    world = world_with(event, latency=math.inf, saving=80, grace_time=300, **options)
    world.run()
    assert world.signalled_at == 100
    assert world.has_saved


def test_the_warning_comes_in_time_though_the_controller_has_stopped_answering():
    world = SlurmWorld(requeue=True, time_limit=300, saving=60)
    world.at(10, lambda: setattr(world, "latency", math.inf))
    world.run()
    assert 180 <= world.signalled_at <= 184
    assert "Slurm did not requeue the job: its controller does not answer" in world.said


def test_ranks_that_outlast_kill_wait_are_ended_in_time_for_the_verdict():
    world = world_with("scancel", saving=999)
    assert world.run().evidence[0].endswith("Slurm left no more time")
    assert world.cut_at == 125


@pytest.mark.parametrize("first_seed", [0, pytest.param(400, marks=pytest.mark.thorough)])
def test_any_order_of_events(first_seed):
    kinds = set()
    for seed in range(first_seed, first_seed + 400):
        chance = random.Random(seed)
        world = SlurmWorld(
            saving=chance.choice([0, 0.3, 4, 20, 70, 2000]), latency=chance.choice([0.01, 0.01, 0.8, 2, 8, math.inf]),
            kill_wait=chance.choice([30, 120]), grace_time=chance.choice([0, 5, 120]), time_limit=600,
            requeue_mode=chance.random() < 0.5, is_new=chance.random() < 0.5, requeues=chance.choice([0, 10]),
            max_restarts=chance.randrange(2), **chance.choice([{}, {"requeue": True}, ON_TERM]),
        )  # fmt: skip
        first = chance.choice(["pre_empt"] * 3 + ["scancel", "scontrol_requeue", "kill_the_launcher", "warning", None])
        second, gap = chance.choice([None, None, "scancel", "launch_stop"]), chance.choice([0.1, 1, 3, 15])
        if first == "warning" and world.job.requeue:
            world.at(100, lambda world=world: world.signal_the_batch_script(world.job.requeue_signal))
        elif first not in ("warning", None):
            world.at(100, getattr(world, first))
        if first and second:
            world.at(100 + gap, getattr(world, second))
        verdict = world.run()
        check(world, verdict, first, second if world.now > 100 + gap and first else None, seed)
        kinds.add(verdict and verdict.kind)
    assert kinds >= {"cancelled", "preempted", "requeued", "time-limit", "interrupted"}


def check(world, verdict, first, second, seed):
    answers = world.latency < 1
    assert world.attempts == 1, f"seed {seed} restarted a job that was ending"
    assert world.questions < 20, f"seed {seed} floods the controller"
    assert len(world.requeued_by) <= 1, f"seed {seed} requeued it twice"
    assert not (world.is_cancelled and world.requeued_by), f"seed {seed} requeued a cancelled job"
    assert "launch" not in world.requeued_by or (world.job.requeue and world.restarts == 1), seed
    assert verdict or not answers, f"seed {seed} was killed before its verdict"
    if first in ("pre_empt", "scancel", "scontrol_requeue", "kill_the_launcher"):
        assert world.signalled_at <= 100 + (3 if world.job.requeue_signal != signal.SIGTERM else 0), seed
    if world.cut_at is not None:
        is_slurms_limit = world.kill_at - world.cut_at <= 5 + 2 * world.latency + 1
        had_its_time = world.cut_at - world.signalled_at >= (95 if world.job.requeue else 900)
        assert is_slurms_limit or had_its_time, f"seed {seed} cut a save for no reason"
    if second == "launch_stop" and world.reported_at is not None and world.reported_at > 115:
        assert "launch" not in world.requeued_by, f"seed {seed} requeued it after launch stop"
    if answers and not second:
        assert world.said_to_run_again == bool(world.requeued_by), seed
        is_due = world.job.requeue and first in ("pre_empt", "warning", None) and world.restarts < 10
        assert world.requeued_by or not is_due, f"seed {seed} was not requeued"


@pytest.mark.parametrize(
    ("printed", "fields", "kind"),
    [
        ("", "JobState=TIMEOUT Reason=TimeLimit", "time-limit"),
        ("", "JobState=COMPLETING\n PreemptTime=1000\n StartTime=1 EndTime=1000", "preempted"),
        ("", "JobState=COMPLETING\n PreemptTime=None", "cancelled"),
        ("error: Exceeded job memory limit", "JobState=COMPLETING", "host-oom"),
        ("*** JOB 7 ON a CANCELLED AT 2026-01-02T03:04:05 DUE TO NODE FAILURE", None, "host-lost"),
        ("*** JOB 7 ON a CANCELLED AT 2026-01-02T03:04:05 ***", "JobState=RUNNING", None),
        ("", "JobState=RUNNING Reason=None\n PreemptTime=None\n Comment=x JobState=TIMEOUT", None),
    ],
)
def test_the_reason_comes_from_the_state_and_the_notices(printed, fields, kind):
    state = fields and parse(f"JobId=7 JobName=a JobState=CANCELLED\n {fields}\n")[0]
    reason = reason_for_ending(Answer(state, printed), requeues=0)
    assert (reason and reason.name) == kind


@pytest.mark.parametrize(
    ("site", "qos", "requeues"),
    [("REQUEUE", "OFF", True), ("CANCEL", "OFF", False), ("CANCEL", "WITHIN,REQUEUE", True),
     ("REQUEUE", "CANCEL", False), ("REQUEUE", "WITHIN", False)],
)  # fmt: skip
def test_the_mode_of_a_qos_outranks_the_sites(monkeypatch, site, qos, requeues):
    """A QOS needs Slurm's database, which the test cluster lacks."""
    settings = {"PreemptMode": site, "PreemptType": "preempt/qos", "SLURM_VERSION": "24.11.5"}
    monkeypatch.setattr(client, "_settings", settings)
    monkeypatch.setattr(client, "_scontrol", lambda *_, timeout: (True, f"QOS=low(2)\n    PreemptMode={qos}\n"))
    job = JobState("JobId=1\n JobState=RUNNING\n Requeue=1 BatchFlag=1\n StartTime=1 EndTime=99\n PreemptTime=9\n")
    assert client.requeues_at_exit(job, timeout=1) == requeues
