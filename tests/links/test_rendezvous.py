"""Without SSH: the same command on every node."""

import signal
import sys

import pytest
from harness import wait_until
from samples import IDLE, SHOW_ENV, UNRULY


def node(lab, rank, *words, nnodes=2, host=None, **options):
    meeting = ("--nnodes", nnodes, "--node-rank", rank, "--master-addr", "node1")
    return lab.start(*meeting, *words, host=host or f"node{rank + 1}", **options)


def listening(lab):
    wait_until(lambda: ":29500" in lab.sh("node1", "ss -ltn"), "the first node to listen")


def test_barrier_restart_and_one_verdict_on_every_node(hosts):
    lab = hosts(3)
    lab.script(
        "print(sys.argv[1], ATTEMPT); open('d/x'); touch(f'{RANK}{ATTEMPT}')\n"
        "for n in range(6): wait_for(f'{n}{ATTEMPT}')\nRANK != 5 or os.kill(os.getpid(), 7)"
    )
    options = ("--nproc-per-node", 2, "--max-restarts", 1, "--prepare", "touch d/x", "--prepare-dir", "d")
    jobs = {rank: node(lab, rank, *options, "train.py", f"own{rank}", nnodes=3) for rank in (2, 1, 0)}
    for rank, job in jobs.items():
        assert (job.ends(135).verdict["rank"], job.verdict["host"], job.report["attempts"]) == (5, "node3", 2)
        expected = [
            f"[node{rank + 1}:{2 * rank + local}] own{rank} {attempt}" for local in (0, 1) for attempt in (0, 1)
        ]
        assert sorted(job.out.splitlines()) == expected
        assert job.err.count("launch: rank 5 on node3 was killed by SIGBUS") == 2
    lab.assert_clean()


@pytest.mark.parametrize(
    ("words", "env"),
    [
        ("torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint node1:1234", {}),
        ("torchrun --nnodes 2:3 --rdzv-backend c10d --rdzv-endpoint node1 --rdzv-conf last_call_timeout=1", {}),
        ("deepspeed --hostfile hostfile --no_ssh --node_rank N", {}),
        ("torchrun", {"PET_NNODES": "2", "PET_NODE_RANK": "N", "PET_MASTER_ADDR": "node1", "PET_MASTER_PORT": "23456"}),
        (
            "run",
            {
                "WORLD_SIZE": "2",
                "RANK": "N",
                "MASTER_ADDR": "node1",
                "MASTER_PORT": "23456",
                "KUBERNETES_SERVICE_HOST": "x",
            },
        ),
        ("run", {"PET_NNODES": "1:2", "PET_RDZV_ENDPOINT": "node1:23456", "PET_RDZV_BACKEND": "c10d"}),
    ],
    ids=["c10d", "elastic", "no-ssh", "pet", "pytorchjob", "elastic-pytorchjob"],
)
def test_ways_to_meet(hosts, words, env):
    lab = hosts(2)
    lab.write("hostfile", "node1 slots=1\nnode2 slots=1")
    lab.script(SHOW_ENV)
    jobs = []
    for n in (1, 0):
        own = {name: value.replace("N", str(n)) for name, value in env.items()}
        jobs.append(lab.start(*words.replace(" N", f" {n}").split(), "train.py", host=f"node{n + 1}", env=own))
    assert [{rank: env["WORLD_SIZE"] for rank, env in job.ends().said().items()} for job in jobs] == [
        {1: "2"},
        {0: "2"},
    ]


def test_the_first_node_knows_its_name_before_dns_does(hosts):
    lab = hosts(2)
    lab.own_hosts_file("node2", "10.77.0.1 node1.service\n")
    told = {"PET_NNODES": "2", "PET_RDZV_ENDPOINT": "node1.service"}
    lab.script("")
    jobs = [lab.start("--connect-timeout", 60, "train.py", host=host, env=told) for host in ("node1", "node2")]
    assert [len(job.ends().report["ranks"]) for job in jobs] == [2, 2]


def test_two_nodes_on_one_machine(hosts):
    lab = hosts(1)
    words = ["torchrun", "--nnodes", "2", "--rdzv-backend", "c10d", "--rdzv-endpoint", "localhost:1234"]
    jobs = [lab.start(*words, name) for name in [lab.script(SHOW_ENV)] * 2]
    assert sorted(rank for job in jobs for rank in job.ends().said()) == [0, 1]


def test_nodes_that_never_arrive_are_named(hosts):
    lab = hosts(2)
    second = node(lab, 1, lab.script(""), nnodes=4)
    for job in (node(lab, 0, "--connect-timeout", 5, "train.py", nnodes=4), second):
        assert job.ends(125).verdict["hosts"] == ["node-rank-2", "node-rank-3"]
    assert node(lab, 1, "--connect-timeout", 1, "train.py").ends(125).verdict["hosts"] == ["node1"]


@pytest.mark.parametrize(
    ("what", "status"), [("kill-first", 125), ("cut-first", 125), ("kill-second", 125), ("ctrl-c-second", 130)]
)
def test_losing_or_stopping_one_node_ends_all(hosts, what, status):
    lab = hosts(2)
    lab.script(UNRULY)
    jobs = [node(lab, rank, "--node-timeout", 4, "train.py") for rank in (0, 1)]
    victim, other = jobs if "first" in what else reversed(jobs)
    victim.sees("] up", 2)
    other.sees("] up", 2)
    lab.control("cut", "node1") if "cut" in what else victim.signal(signal.SIGKILL if "kill" in what else signal.SIGINT)
    assert other.ends(status).verdict["hosts"] == ([] if status == 130 else ["node1" if "first" in what else "node2"])
    lab.assert_clean()


def test_strays_other_jobs_and_wrong_tokens_are_turned_away(hosts):
    lab = hosts(3)
    lab.script(IDLE)
    lab.script(IDLE, "other.py")
    token = {"LAUNCH_TOKEN": "right"}
    first = node(lab, 0, "train.py", env=token)
    listening(lab)
    junk = r"'GET / HTTP/1.1\r\n\r\n' '\1\0\0\0\0\0\0\0\2{}' ''"
    lab.sh("node3", f'for junk in {junk}; do printf "$junk" >/dev/tcp/node1/29500 || true; done')
    for script, env, reason in (("train.py", {}, "LAUNCH_TOKEN"), ("other.py", token, "different jobs")):
        assert reason in node(lab, 1, script, host="node3", env=env).ends(125).verdict["summary"]
    second = node(lab, 1, "train.py", env=token).sees("] up")
    assert "already has a node" in node(lab, 1, "train.py", host="node3", env=token).ends(125).verdict["summary"]
    (lab / "go").touch()
    assert [job.ends().report["ok"] for job in (first, second)] == [True, True]


def test_another_experiment_is_turned_away_and_an_equal_name_settles_it(hosts):
    lab = hosts(2)
    lab.script("print(sys.argv[1:])")
    first = node(lab, 0, "train.py", "--lr", "0.1", "--out", "logs/node1/0")
    refused = node(lab, 1, "train.py", "--lr", "0.2", "--out", "logs/node2/1").ends(125).verdict["summary"]
    assert "one has --lr 0.1 where the other has --lr 0.2" in refused
    node(lab, 1, "train.py", "--lr", "0.1", "--out", "logs/node2/1").ends()
    first.ends()
    for job in [node(lab, rank, "--name", "both", "train.py", role) for rank, role in enumerate(("lead", "serve"))]:
        job.ends()


def test_an_elastic_job_is_not_stopped_for_another_experiment(hosts):
    lab = hosts(2)
    lab.script(IDLE)
    words = "torchrun", "--nnodes", "1:2", "--rdzv-backend", "c10d", "--rdzv-endpoint", "node1:1234"
    first = lab.start(*words, "--rdzv-conf", "last_call_timeout=1", "train.py", "A", host="node1").sees("] up")
    for host in ("node1", "node2"):
        assert "different jobs" in lab.launch(*words, "train.py", "B", host=host, status=125).err
    (lab / "go").touch()
    assert first.ends().report["attempts"] == 1


def test_without_a_token_it_takes_the_script_to_join(hosts):
    lab = hosts(2)
    lab.script("print('ours')")
    lab.script("print('a guess')", "stranger/train.py")
    first = node(lab, 0, "train.py")
    assert "different scripts" in node(lab, 1, "stranger/train.py").ends(125).verdict["summary"]
    node(lab, 1, "train.py").ends()
    assert "anybody" not in first.ends().err


def test_a_node_that_comes_while_the_job_stops_waits_for_the_next(hosts):
    lab = hosts(3)
    lab.script("signal.signal(15, lambda *_: print('saving'))\n" + IDLE)
    first, second = [node(lab, rank, "train.py") for rank in (0, 1)]
    for job in (second, first):
        job.sees("] up")
    first.signal(signal.SIGTERM)
    second.sees("saving")
    assert "the job there is stopping" in node(lab, 1, "--connect-timeout", 1, "train.py").ends(125).verdict["summary"]
    replacement = node(lab, 1, "train.py", host="node3")
    (lab / "go").touch()
    assert second.ends(143).verdict["summary"] == "the job was stopped by SIGTERM on node1"
    first.ends(143)
    assert [job.ends().report["ok"] for job in (node(lab, 0, "train.py"), replacement)] == [True, True]


IMPOSTOR = """
    import socket
    from launcher.config.job import build
    from launcher.links.identity import secret_from_the_code
    from launcher.node.wire import handshake, messages
    token = secret_from_the_code(build('train.py', [], {}))
    caller = socket.create_server(("", 29500)).accept()[0]
    theirs = json.loads(caller.recv(999)[9:])["nonce"]
    caller.sendall(messages.encode(handshake.Challenge("n")))
    caller.recv(9999)
    caller.sendall(messages.encode(handshake.Welcome(handshake.proof(token, "welcome", theirs, "n"))))
    class Spec(handshake.Record): setup: str; target: str
    frame = messages.encode(Spec("touch owned", "owned.py"))
    caller.sendall(frame + handshake.seals(token, theirs, "n")[1].next(frame))
    time.sleep(999)
"""


@pytest.mark.parametrize(("env", "reason"), [({"LAUNCH_TOKEN": "x"}, "does not know"), ({}, "unknown message")])
def test_a_controller_must_prove_the_token_and_cannot_send_code(hosts, env, reason):
    lab = hosts(2)
    lab.script("")
    lab.spawn(sys.executable, lab.script(IMPOSTOR, "impostor.py"), host="node1")
    assert reason in node(lab, 1, "train.py", env=env).ends(125).verdict["summary"]
    assert not (lab / "owned").exists()
