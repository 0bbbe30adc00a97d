"""The deep check under NCCL, on GPUs with a fault. test_scenarios.py has it on healthy ones."""

import json
import textwrap

import pytest
import simgpu

# Has a trial call `befall` before each all-reduce of the tensor that it times.
BEFORE_AN_ALL_REDUCE = """
plain = torch.distributed.all_reduce
def all_reduce(values, *args):
    return befall(values) if len(values) > 1 else plain(values, *args)
torch.distributed.all_reduce = all_reduce
"""
# Each try starts with a sound link, so that it is the all-reduce that hangs, and not NCCL's start.
CUT = """
faults = os.environ["SIMGPU_DIR"] + "/faults"
open(faults, "w").close()
def befall(values):
    with open(faults, "a") as file: print("1 cut", file=file)
    plain(values)
"""


def deep_check(place, code="", status=125):
    """Return what the check found, and the causes of its findings. `code` runs in each trial."""
    place.env = {"SIMGPU_COUNT": "2", **place.env, "PYTHONPATH": str(simgpu.FOR_THE_DEEP_CHECK)}
    place.env["SIMGPU_IN_TRIALS"] = code and BEFORE_AN_ALL_REDUCE + textwrap.dedent(code)
    found = json.loads(place.command("check", "--deep", "--json", status=status).out)
    place.assert_clean(timeout=15)
    return found["deep"], [each["cause"] for host in found["hosts"] for each in host["findings"]]


def test_a_slow_gpu_is_named(gpus):
    shows_no_flag = [
        f"1 says clocks_event_reasons.{flag}=Not Active" for flag in ("hw_slowdown", "hw_thermal_slowdown")
    ]
    gpus.write(".gpus/faults", "\n".join(["1 slow 6", *shows_no_flag]))  # or the health check would find it first
    _, [cause] = deep_check(gpus, status=0)
    assert cause.startswith("the GPU of local rank 1 is slow")


def test_a_cut_link_times_out_whatever_the_job_has_set(gpus):
    gpus.env |= {"SIMGPU_PEER_TIMEOUT": "3", "TORCH_NCCL_BLOCKING_WAIT": "1"}
    _, causes = deep_check(gpus, CUT)
    assert causes == ["its GPUs cannot all-reduce: the all-reduce timed out after 3 s"]


def test_the_watchdogs_reason_for_an_abort_is_given(gpus):
    code = """
        def befall(values):
            torch.cuda._sleep(10**11); plain(values)  # so that the watchdog has an unfinished collective
            __import__("ctypes").CDLL(None).simgpu_fail_a_kernel(214); __import__("time").sleep(999)
    """
    _, causes = deep_check(gpus, code)
    reason = "its process ended with status -6: CUDA error: uncorrectable ECC error encountered"
    assert causes == [f"its GPUs cannot all-reduce: {reason}"]
    assert not list(gpus.path.glob("dumps/*"))


@pytest.mark.parametrize(
    ("instead", "error"),
    [
        ("torch.distributed.group.WORLD.abort()", "NCCL communicator was aborted"),
        ("pass", "an all-reduce came out wrong"),
    ],
    ids=["aborted", "sound"],
)
def test_an_unfinished_sum_is_a_wrong_result_only_on_a_sound_communicator(gpus, instead, error):
    deep, _ = deep_check(gpus, f"def befall(values): {instead}")
    assert deep["links"][0]["error"].startswith(error)


def test_a_crash_on_a_gpu_is_not_put_down_to_the_cpu(gpus):
    _, causes = deep_check(gpus, "torch.Tensor.__matmul__ = lambda *_: os.abort()")
    assert causes == ["the GPU of local rank 1 failed: its process ended with status -6"]
