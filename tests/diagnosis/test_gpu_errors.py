"""An error on the GPU that the script meets in a library, which only says that a call has failed."""

import pytest

from launcher.diagnosis import live
from launcher.node.wire.evidence import Evidence, Report, Thrown
from launcher.node.wire.progress import Trace
from launcher.node.wire.records import dumps

ECC = "uncorrectable ECC error encountered"
WATCHDOG = f"  what():  [PG ID 0 Rank 0] Process group watchdog thread terminated with exception: CUDA error: {ECC}\n"


@pytest.mark.parametrize(
    "message",
    ["CUDA error: CUBLAS_STATUS_EXECUTION_FAILED when calling `cublasSgemm`", "NCCL Error 1: unhandled cuda error"],
)
@pytest.mark.parametrize(
    ("known", "is_the_hardware"),
    [({}, False), ({"stderr": WATCHDOG}, True), ({"trace": dumps(Trace([], [], gpu_error=ECC))}, True)],
    ids=["nothing", "the-watchdog", "the-gpu"],
)
def test_what_else_is_known_gives_the_reason(message, known, is_the_hardware):
    report = Report([Thrown("RuntimeError", message, '  File "train.py", line 9, in step\n')])
    cause = live.cause_of(None, Evidence(report, shimmed=True, **known), "a")
    assert (cause.kind.name == "gpu-hardware") == is_the_hardware
