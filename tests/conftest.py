import contextlib
import importlib.util
import os
import signal
from pathlib import Path

import pytest
from harness import NO_SPINNING, Cluster, Place, why_no_cluster
from hypothesis import settings
from machines import Machines, OnNfs
from pacing import turn

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--rounds", type=int, default=1, help="how often tests/gpu/test_accidents.py runs each case")
    parser.addoption("--nfs", metavar="VERSION", help="run on scripts/machines, with the folder `cache` on that NFS")
    parser.addoption("--at-once", type=int, metavar="N", help="with -n, run more than N tests only while cores idle")


def pytest_collection_modifyitems(items):
    for item in items:
        if "hosts" in item.fixturenames:
            item.add_marker(pytest.mark.cluster)
    items.sort(key=lambda item: not item.get_closest_marker("slow"))  # so that no worker ends on a long one


@pytest.hookimpl(wrapper=True, tryfirst=True)  # so that a test's time limit starts with its turn
def pytest_runtest_protocol(item):
    options = item.config.option
    if not (options.at_once and hasattr(item.config, "workerinput")):
        return (yield)
    with turn(Path(options.basetemp).parent, options.at_once):  # xdist puts each worker's folder in the run's
        return (yield)


def pytest_runtest_setup(item):
    if item.get_closest_marker("torch") and not importlib.util.find_spec("torch"):
        pytest.skip("torch is not installed")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"in CI a skip is a failure: {report.longrepr}"
    return report


@pytest.fixture(autouse=True)
def quick_torch(request, monkeypatch):
    """See support/quick_torch.pth. The tests of what runs inside a rank keep Python's garbage collection as it is."""
    if request.node.get_closest_marker("torch") and request.path.parent.name != "node":
        monkeypatch.setenv("PYTHON_TEST_QUICK_TORCH", "1")


@pytest.fixture(autouse=True)
def no_spinning(request, monkeypatch):
    if request.node.get_closest_marker("torch"):
        for name, value in NO_SPINNING.items():
            monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def machines(request):
    """`machines()` returns four hosts that share NFS, and new ones once a test has broken those."""
    with contextlib.ExitStack() as stack:

        def running():
            if not (started and started[-1].is_whole):
                stack.close()
                started.append(stack.enter_context(Machines(4, f"vers={request.config.option.nfs or 4.2}")))
            return started[-1]

        started = []
        yield running


@pytest.fixture
def here(request, machines):
    with OnNfs(machines(), head="node1") if request.config.option.nfs else Place() as place:
        yield place


@pytest.fixture
def hosts(request, machines):
    """`hosts(N)` starts a cluster of head and node1..nodeN for this test alone.

    `slurm=True` or `sge=True` adds that scheduler. The test is skipped if a program named in `needs` is missing.
    """
    with contextlib.ExitStack() as stack:

        def start(nodes, needs=(), **options):
            if request.config.option.nfs:
                return stack.enter_context(OnNfs(machines()))
            if reason := why_no_cluster(options.get("slurm", False), options.get("sge", False), needs):
                pytest.skip(reason)
            # That key exchange is most of a login's cost. The tests of SSH itself keep OpenSSH's defaults.
            sshd_conf = "" if request.path.parent.name == "links" else "KexAlgorithms -sntrup761*"
            return stack.enter_context(Cluster(nodes, sshd_conf=sshd_conf, **options))

        yield start


@pytest.fixture
def slurm(hosts):
    """`slurm(CONF)` starts two nodes with a real Slurm, and no sshd."""

    def start(conf=""):
        lab = hosts(2, slurm=True, slurm_conf=conf)
        for host in ("node1", "node2"):
            os.kill(lab.sshd(host), signal.SIGTERM)
        return lab

    return start


@pytest.fixture
def sge(hosts):
    """Two nodes with a real Grid Engine, and no sshd. Its parallel environment is called `mpi`."""
    lab = hosts(2, sge=True)
    for host in ("node1", "node2"):
        os.kill(lab.sshd(host), signal.SIGTERM)
    return lab
