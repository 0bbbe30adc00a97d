"""PBS, LSF and Grid Engine. Only the last is real here: the others are their variables, on real SSH hosts."""

import json

import pytest
from harness import wait_until
from samples import IDLE, UNRULY

from launcher import LaunchError
from launcher.config.job import build
from launcher.runtime.planning import make_plan

SHOW = "print(json.dumps([os.uname()[1], os.environ['WORLD_SIZE'], os.environ.get('MY_DATA')]))"
ON_BOTH = {0: ["node1", "2", "here"], 1: ["node2", "2", "here"]}


def plan(environ, **options):
    return make_plan(build("train.py", (), options), environ)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("PBS_NODEFILE", "b.site\na.site\nb.site\na.site\n"),
        ("PBS_NODEFILE", "b.site\r\nb.site\r\n\r\na.site\r\na.site"),
        ("PE_HOSTFILE", "b.site 1 all.q@b UNDEFINED\na.site 2 all.q@a 0,0:0,1\nb.site 1 other.q@b <NULL>\n"),
        ("LSB_MCPU_HOSTS", "b.site 2 a.site 2 "),
    ],
)
def test_each_node_counts_once_and_its_slots_are_no_ranks(tmp_path, name, text):
    (tmp_path / "nodes").write_text(text)
    environ = {name: text if name == "LSB_MCPU_HOSTS" else str(tmp_path / "nodes")}
    found = plan(environ)
    assert [(host.name, host.slots) for host in found.hosts] == [("b.site", None), ("a.site", None)]
    assert found.grant.tasks == 4
    assert plan(environ | {"LAUNCH_RUN_ID": "of the rank that this runs in"}).on_this_machine
    assert [host.name for host in plan(environ, hosts="c:1").hosts] == ["c"]


@pytest.mark.parametrize(
    ("environ", "message"),
    [
        ({"PBS_NODEFILE": "/no/such"}, "/no/such"),
        ({"LSB_MCPU_HOSTS": "a 4 b"}, "LSB_MCPU_HOSTS is not as LSF writes it"),
        ({"LSB_MCPU_HOSTS": "-oProxyCommand=x 1"}, "LSB_MCPU_HOSTS is not as LSF writes it"),
        ({"LSB_MCPU_HOSTS": "a 1 b 1", "LSF_PM_TASKID": "2"}, "Drop blaunch"),
        ({"PBS_JOBID": "7.s", "PBS_TASKNUM": "00000002", "PBS_NODENUM": "0"}, "Drop pbsdsh"),
        ({"JOB_ID": "7", "SGE_JOB_SPOOL_DIR": "/s", "JOB_NAME": "petask"}, "Drop qrsh -inherit"),
    ],
)
def test_what_would_run_at_another_size_is_refused(environ, message):
    with pytest.raises(LaunchError, match=message):
        plan(environ)
    assert plan(environ, hosts="localhost,").size == 1


def test_pbs_variables_in_a_slurm_job_mean_nothing():
    environ = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "n[1-2]", "PBS_JOBID": "7", "PBS_TASKNUM": "0"}
    assert plan(environ, dry_run=True).size == 2


def test_a_job_of_one_node_needs_no_list():
    found = plan({"JOB_ID": "7", "SGE_JOB_SPOOL_DIR": "/s"})
    assert found.on_this_machine
    assert found.scheduler == "SGE"
    assert not plan({"JOB_ID": "of some CI"}).scheduler


@pytest.mark.parametrize("program", [None, "pbs_attach", "blaunch"])
def test_pbs_and_lsf_jobs_run_on_all_their_nodes(hosts, program):
    lab = hosts(2)
    env = {"MY_DATA": "here", "PATH": f"{lab / 'bin'}:{lab.env['PATH']}"}
    if program == "blaunch":
        env |= {"LSB_JOBID": "7", "LSB_JOBINDEX": "0", "LSB_MCPU_HOSTS": "node1 1 node2 1"}
        lab.write("bin/blaunch", f'#!/bin/sh\necho "$1" >{lab / "used"}; exec ssh "$@"', executable=True)
    else:
        env |= {"PBS_JOBID": "7.head", "PBS_NODEFILE": str(lab / lab.write("nodes", "node1\nnode2\n"))}
    if program == "pbs_attach":
        lab.write("bin/pbs_attach", f'#!/bin/sh\necho "$1 $2" >{lab / "used"}; shift 2; "$@"', executable=True)
    assert lab.launch(lab.script(SHOW), env=env, host="node1").said() == ON_BOTH
    assert not program or (lab / "used").read_text() == {"blaunch": "node2\n", "pbs_attach": "-j 7.head\n"}[program]
    assert lab.command("logs", 7).out.count('"here"') == 2
    lab.assert_clean()


def test_gpus_that_may_be_another_jobs_are_not_taken(hosts):
    lab = hosts(2)
    lab.write("gpus", "[ $(hostname) = node1 ] || export CUDA_VISIBLE_DEVICES=0,1,2,3")
    env = {"PBS_NODEFILE": str(lab / lab.write("nodes", "node1\nnode2\n")), "CUDA_VISIBLE_DEVICES": "2,3"}
    job = lab.launch("--setup", ". ./gpus", lab.script(SHOW), env=env, host="node1", status=125)
    assert "it shows 4 GPUs, and PBS gave the first node only 2" in job.err


def qsub(lab, command, *options):
    lab.write("job", f"#!/bin/sh\nexec {command}")
    return lab.spawn("qsub", "-sync", "y", "-V", "-cwd", "-j", "y", "-o", "log", "-pe", "mpi", 2, *options, "job")


def log(lab):
    return (lab / "log").read_text() if (lab / "log").exists() else ""


def test_a_real_grid_engine_job_needs_no_ssh_and_outlives_a_rank_that_is_killed(sge):
    lab = sge
    lab.script("ATTEMPT or not RANK or os.kill(os.getpid(), 9)\nATTEMPT or wait_for('never')\n" + SHOW)
    qsub(lab, "launch --max-restarts 1 train.py", "-v", "MY_DATA=here").ends()
    assert [f'["node{node}", "2", "here"]' in log(lab) for node in (1, 2)] == [True, True], log(lab)
    [run] = json.loads(lab.command("ps", "-a", "--json").out)
    assert (run["scheduler"], run["job_id"], run["state"]) == ("SGE", "1", "succeeded")
    lab.assert_clean()


@pytest.mark.slow
def test_qdel_leaves_nothing(sge):
    lab = sge
    job = qsub(lab, f"launch --grace 1 {lab.script(UNRULY)}")
    wait_until(lambda: log(lab).count("] up") == 4, lambda: log(lab))
    lab.sh("head", "qdel 1")
    job.wait()
    wait_until(lambda: not lab.sh("head", "qstat"))
    assert "has no verdict" in lab.command("attach", 1, status=125).err
    lab.assert_clean(timeout=60)


def test_a_job_that_a_rank_has_submitted_is_not_taken_for_that_rank(sge):
    lab = sge
    lab.env["LAUNCH_RUN_ID"] = "of the rank that calls qsub"
    qsub(lab, f"launch --dry-run {lab.script(IDLE)}").ends()
    assert log(lab).startswith("2 ranks on 2 hosts")
