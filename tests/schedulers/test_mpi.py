"""Under a real mpirun, of Open MPI and of MPICH, the tasks are one job of the size that mpirun was given."""

import json

import pytest
from harness import LAUNCH, REPORT

from launcher import LaunchError
from launcher.config.job import build
from launcher.runtime.planning import make_plan

MPIRUN = {
    "mpirun.openmpi": lambda each: (
        "--allow-run-as-root", "-x", "XDG_STATE_HOME", "-x", "PYTHON_TEST_MARK", "-H", f"node1:{each},node2:{each}"
    ),
    "mpiexec.hydra": lambda _: ("-hosts", "node1,node2"),  # which deals the tasks round the hosts
}  # fmt: skip
SHOW = """
    of_a_task = [name for name in os.environ if name.startswith(("OMPI_", "PMI"))]
    print(json.dumps([os.uname()[1], os.environ["LOCAL_RANK"], len(os.sched_getaffinity(0)), *of_a_task]))
"""


def mpirun(lab, program, each, *words):
    return lab.spawn(program, *MPIRUN[program](each), "-n", 2 * each, LAUNCH, *words)


@pytest.mark.parametrize("program", MPIRUN)
def test_the_tasks_are_one_job_and_one_run(hosts, program):
    lab = hosts(2, needs=[program])
    cpus = int(lab.sh("node1", "nproc"))
    for each in (1, 2):
        job = mpirun(lab, program, each, lab.script(SHOW)).ends()
        assert job.said() == {rank: [f"node{rank // each + 1}", str(rank % each), cpus] for rank in range(2 * each)}
        assert (job.out + job.err).count("launch: starting") == 1
    assert [run["ranks"] for run in json.loads(lab.command("ps", "-a", "--json").out)] == [4, 2]
    assert lab.command("logs").out.count('] ["node') == 4
    lab.assert_clean()


@pytest.mark.parametrize("program", MPIRUN)
def test_a_failure_has_its_verdict_before_mpirun_kills_the_rest(hosts, program):
    lab = hosts(2, needs=[program])
    lab.script("RANK == 3 and sys.exit(7); wait_for('never')")
    job = mpirun(lab, program, 2, "--report", REPORT, "--notify", "sleep 3; touch notified", "train.py").ends(7)
    assert job.verdict["rank"] == 3
    assert (job.out + job.err).count("exit-code") == 1
    assert (lab / "notified").exists()
    assert "--nproc-per-node is 8" in mpirun(lab, program, 2, "--nproc-per-node", 8, "train.py").ends(2).err
    lab.assert_clean()


def test_hosts_that_do_not_know_each_others_names_meet_by_address(hosts):
    lab = hosts(2, needs=["mpiexec.hydra"])
    lab.own_hosts_file("node2", "127.0.0.1 localhost\n10.77.0.254 head\n10.77.0.2 node2\n")
    job = mpirun(lab, "mpiexec.hydra", 1, "--connect-timeout", 30, lab.script(SHOW)).ends()
    assert len(job.said()) == 2


TASK = {"MV2_COMM_WORLD_RANK": "1", "MV2_COMM_WORLD_SIZE": "2"}
TASK |= {"MV2_COMM_WORLD_LOCAL_RANK": "0", "MV2_COMM_WORLD_LOCAL_SIZE": "1"}


def test_without_a_store_they_meet_at_the_given_address_or_are_refused():
    found = make_plan(build("train.py", (), {}), TASK | {"MASTER_ADDR": "m"})
    assert (found.size, found.rendezvous.address, found.rendezvous.node_rank) == (2, "m", 1)
    with pytest.raises(LaunchError, match="2 tasks cannot find each other"):
        make_plan(build("train.py", (), {}), TASK)
    with pytest.raises(LaunchError, match="each would run the whole job"):
        make_plan(build("train.py", (), {"hosts": "a,b"}), TASK)
    with pytest.raises(LaunchError, match="does not say how many"):
        make_plan(build("train.py", (), {}), {"PALS_LOCAL_RANKID": "0", "PALS_LOCAL_SIZE": "1", "PALS_RANKID": "1"})
