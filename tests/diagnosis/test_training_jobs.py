"""Real jobs that train wrongly, and healthy ones that look like them."""

import pytest
from training_cases import CASES, check_findings, start

pytestmark = pytest.mark.torch
QUICK = ("--preload", "torch,torch._dynamo")


@pytest.mark.parametrize("name", CASES)
def test_a_job_in_plain_torch(here, name):
    check_findings(start(here, name, *QUICK).ends(), name)
