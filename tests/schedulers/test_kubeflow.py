"""The variables that Kubeflow gives a pod, by its source."""

import pytest

from launcher import LaunchError
from launcher.config.job import build
from launcher.runtime.planning import make_plan

V1 = {"KUBERNETES_SERVICE_HOST": "x", "MASTER_ADDR": "m", "MASTER_PORT": "23456", "RANK": "1", "WORLD_SIZE": "3"}
V2 = {"PET_NNODES": "3", "PET_NODE_RANK": "1", "PET_MASTER_ADDR": "m", "PET_MASTER_PORT": "23456"}
ELASTIC = {"PET_NNODES": "2:3", "PET_RDZV_ENDPOINT": "m:23456", "PET_RDZV_BACKEND": "c10d"}


def plan(environ, **options):
    return make_plan(build("train.py", (), options), environ)


@pytest.mark.parametrize(
    ("environ", "least", "node_rank"),
    [
        (V1, 3, 1),
        (V1 | {"WORLD_SIZE": "12", "PET_NNODES": "3"}, 3, 1),
        (V1 | {"LOCAL_RANK": "0"}, 3, 1),
        (V2, 3, 1),
        (ELASTIC, 2, None),
    ],
)
def test_the_pods_form_one_job(environ, least, node_rank):
    found = plan(environ | {"PET_NPROC_PER_NODE": "4"})
    assert (found.minimum, found.size, found.rendezvous[:3]) == (least, 3, ("m", 23456, node_rank))
    assert found.hosts[node_rank or 0].slots == 4


@pytest.mark.parametrize(("value", "slots"), [("4", 4), ("auto", None), ("gpu", None)])
@pytest.mark.parametrize("more", [{}, {"PET_NNODES": "1"}])
def test_one_pod_has_its_ranks_too(value, slots, more):
    found = plan({"PET_NPROC_PER_NODE": value, **more})
    assert ([host.slots for host in found.hosts], found.rendezvous) == ([slots], None)


def test_within_a_rank_they_mean_nothing():
    found = plan(V2 | {"PET_NPROC_PER_NODE": "4", "TORCHELASTIC_RUN_ID": "x"})
    assert ([host.slots for host in found.hosts], found.rendezvous) == ([None], None)


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"PET_NNODES": "2"}, "nothing says how they meet"),
        (ELASTIC | {"PET_RDZV_BACKEND": "etcd"}, "rdzvBackend to c10d"),
        (ELASTIC | {"PET_RDZV_ENDPOINT": "a:b"}, "PET_RDZV_ENDPOINT is 'a:b'"),
        (V2 | {"PET_NPROC_PER_NODE": "many"}, "PET_NPROC_PER_NODE is 'many'"),
    ],
)
def test_what_cannot_be_followed_is_refused(environ, message):
    with pytest.raises(LaunchError, match=message):
        plan(environ)


@pytest.mark.parametrize(("options", "attempts"), [((), 3), (("--max-restarts", 0), 1)])
def test_its_number_of_restarts_counts_unless_one_is_given(here, options, attempts):
    job = here.launch(*options, here.script("sys.exit(3)"), env={"PET_MAX_RESTARTS": "2"}, status=3)
    assert job.report["attempts"] == attempts
