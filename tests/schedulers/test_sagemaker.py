"""SageMaker, by the variables that its training toolkit sets and the file that its manual describes."""

import json

import pytest

from launcher import LaunchError
from launcher.config.job import build
from launcher.runtime.planning import make_plan
from launcher.schedulers import sagemaker

TOOLKIT = {"SM_HOSTS": '["algo-1","algo-2"]', "SM_CURRENT_HOST": "algo-2", "SM_CURRENT_INSTANCE_GROUP_HOSTS": "[]"}


def meeting(environ):
    found = make_plan(build("train.py", (), {}), environ)
    return found.size, found.rendezvous.address, found.rendezvous.node_rank


def test_the_hosts_meet_at_the_first_of_their_group():
    assert meeting(TOOLKIT) == (2, "algo-1", 1)
    assert meeting(TOOLKIT | {"SM_CURRENT_INSTANCE_GROUP_HOSTS": '["algo-2","algo-3","algo-4"]'}) == (3, "algo-2", 0)


def test_a_container_without_the_toolkit_has_the_file(tmp_path, monkeypatch):
    (tmp_path / "config").write_text(json.dumps({"current_host": "algo-2", "hosts": ["algo-1", "algo-2"]}))
    monkeypatch.setattr(sagemaker, "RESOURCE_CONFIG", str(tmp_path / "config"))
    assert meeting({"TRAINING_JOB_NAME": "t"}) == (2, "algo-1", 1)


@pytest.mark.parametrize("wrong", [{"SM_HOSTS": "algo-1,algo-2"}, {"SM_HOSTS": '"ab"'}, {"SM_CURRENT_HOST": "other"}])
def test_what_cannot_be_followed_is_refused(wrong):
    with pytest.raises(LaunchError, match="SM_HOSTS"):
        meeting(TOOLKIT | wrong)


def test_hosts_without_a_shared_home_are_one_run_whose_first_host_has_the_whole_log(hosts):
    lab = hosts(2)
    lab.script("print('world', os.environ['WORLD_SIZE'])")
    envs = {
        host: {"SM_HOSTS": '["node1","node2"]', "SM_CURRENT_HOST": host, "XDG_STATE_HOME": str(lab / host)}
        for host in ("node2", "node1")
    }
    jobs = [lab.start("train.py", env=env, host=host) for host, env in envs.items()]
    [run_id] = {job.ends().report["run_id"] for job in jobs}
    logs = [lab.command("logs", run_id, env=env, host=host).out for host, env in envs.items()]
    assert [text.count("world 2") for text in logs] == [1, 2]
