"""Which of the launcher's variables a rank on another host gets."""

import json
import re

import pytest
from harness import LAUNCH, pids, proc
from samples import SHOW_ENV

from launcher.config import forwarding
from launcher.text.secrets import Secrets


def variables(text):
    return dict(word.split("=", 1) for word in text.split())


SETTINGS = variables("""
    TZ=Asia/Tokyo SEED_3=7 ENV=prod lr=0.1 DATA_PATH=/data/v2 NO_COLOR=1 LOGLEVEL=INFO MY_EMPTY= REDIS_HOST=head
    EOS_TOKEN=</s> THINK_TOKEN=<think> PAD_TOKEN=pad MAX_TOKENS=4096 MAX_TOKEN=4096 TOKEN_BUDGET=1e9 LABEL_KEY=label
    TOKENIZER_NAME=gpt2 TOKENIZER_REVISION=607a30d783dfa663caf39e06633721c8d4cfcd7e USE_AUTH=true SECOND_PASS=1
    GIT_COMMIT=607a30d783dfa663caf39e06633721c8d4cfcd7e GIT_AUTHOR_NAME=me DB_PASSWORD_FILE=/run/secrets/db
    DB_URL=postgres://me@db/runs AWS_REGION=eu-west-1 MODEL_SERVICE_HOST=models OMPI_MCA_btl=^openib HYDRA_FULL_ERROR=1
    SLURM_ARRAY_TASK_ID=3 PBS_JOBID=7.head HF_TOKEN=hush WANDB_API_KEY=hush https_proxy=http://me:hush1@proxy
""")
SECRETS = variables("""
    OPENAI_API_KEY=hush OPENAI_API_KEY_2=hush AWS_ACCESS_KEY_ID=hush AWS_SECRET_ACCESS_KEY=/hush AWS_SESSION_TOKEN=hush
    PGPASSWORD=123456 MYSQL_PWD=hush GITHUB_PAT=hush SECRET_KEY_BASE=hush STRIPE_KEY=hush my_token=hush DB_PASS=hush
    TOKEN_FOR_CI=a8Fk29dLq0Zx71Bn SLACK_WEBHOOK_URL=https://x/y SENTRY_DSN=https://x TOKENIZER_API_KEY=hush
    DATABASE_URL=postgres://me:hush1@db/runs REDIS=redis://:hush1@db BLOB=https://x/y?sv=1&sig=hush1
    REPO=https://0123456789abcdef0123@example.org/x ODBC=Server=db;Pwd=hush MINE=hf_abcdefghijklmnopqrstuvwx
    CONF={"api_key":"hush1"} BEARING=eyJhbGciOiJIUzI1.eyJzdWIi.x
""")
OF_A_CLUSTER = variables("LOADEDMODULES=cuda _LMFILES_=/x _ModuleTable001_=x MODULEPATH=/x AWS_ROLE_ARN=arn")
OF_ONE_MACHINE = variables("""
    HOME=/x USER=me HOSTNAME=head TMPDIR=/x DISPLAY=:0 SSH_AUTH_SOCK=/x KRB5CCNAME=/x XDG_RUNTIME_DIR=/x SHELLOPTS=x
    CUDA_VISIBLE_DEVICES=0 HABANA_VISIBLE_MODULES=0 ZE_AFFINITY_MASK=0 VLLM_HOST_IP=10.0.0.1 BASH_FUNC_module%%=()
    SLURM_JOB_ID=7 SLURM_PROCID=0 SLURMD_NODENAME=head OMPI_COMM_WORLD_RANK=0 OMPI_MCA_orte_hnp_uri=x PMI_RANK=0
    PMIX_RANK=0 PBS_NODENUM=0 RANK=0 MASTER_ADDR=x LAUNCH_TOKEN=hush WANDB_SERVICE=x __CF_USER_TEXT_ENCODING=x
""")


def test_what_is_sent():
    everything = SETTINGS | SECRETS | OF_A_CLUSTER | OF_ONE_MACHINE
    assert forwarding.pick(everything, in_a_batch_job=False) == SETTINGS
    assert forwarding.pick(everything, in_a_batch_job=False, with_secrets=True) == SETTINGS | SECRETS
    assert forwarding.pick(everything, in_a_batch_job=True) == SETTINGS | SECRETS | OF_A_CLUSTER


def test_the_services_of_a_pod_stay_in_it():
    pod = variables("""
        KUBERNETES_SERVICE_HOST=10.0.0.1 DB_SERVICE_HOST=10.0.0.2 DB_SERVICE_PORT_SQL=5 DB_PORT=tcp://10.0.0.2:5
        DB_PORT_5_TCP_ADDR=10.0.0.2 BOARD_PORT=6006
    """)
    assert forwarding.pick(pod, in_a_batch_job=False) == {"BOARD_PORT": "6006"}


def test_a_secret_of_the_environment_is_masked_whatever_shows_it_to_be_one():
    secrets = Secrets(environ=variables("PGPASSWORD=opensesame DB=postgres://me:swordfish@db TOKENIZER=wordpiece"))
    assert secrets.mask_lines(b"opensesame me:swordfish@db wordpiece") == b"${PGPASSWORD} me:...@db wordpiece"


def test_a_remote_rank_has_what_a_local_one_has(hosts):
    lab = hosts(1)
    lab.write("ca.pem", "")
    lab.sh("head", "mkdir /tmp/mine; touch /tmp/mine/ca.pem /tmp/mine/lib.so")
    lab.sh("node1", "mkdir /tmp/node1")
    own = "NCCL_SOCKET_IFNAME=eth0 GLOO_SOCKET_IFNAME=eth0 TZ=UTC SCRATCH=/tmp/node1 MY_IP=10.77.0.1 WHERE=node1"
    (lab.state / "bashrc").write_text(f'[ "$HOSTNAME" != node1 ] || export {own}')
    odd = {"a.b": "1", "LINES_2": "a\nb '\"$x `y`", "BYTES": "\udcff", "MARKED": "to be seen in no command line"}
    usable = {"LC_TIME": "C.UTF-8", "CURL_CA_BUNDLE": str(lab / "ca.pem"), "CXX": "sh -e", "GLOO_SOCKET_IFNAME": "lo"}
    unusable = variables("""
        LC_PAPER=xx_YY.UTF-8 SSL_CERT_FILE=/tmp/mine/ca.pem CC=no-such-cc XDG_CACHE_HOME=/tmp/mine/.cache
        LD_AUDIT=/tmp/mine/lib.so
    """)
    of_head = variables("NCCL_SOCKET_IFNAME=wlan0 SCRATCH=/tmp/mine MY_IP=10.77.0.254 WHERE=head")
    left_out = variables("TMPDIR=/tmp/mine DISPLAY=:0 CUDA_VISIBLE_DEVICES=5") | SECRETS
    env = SETTINGS | odd | usable | unusable | of_head | left_out
    lab.script(SHOW_ENV + "; wait_for('go')")
    options = ("--hosts", "head:1,node1:1", "--env", "PGPASSWORD", "--ssh-option", "SendEnv=-*")
    job = lab.start(*options, "train.py", env=env).sees("MASTER_PORT", 2)
    assert not [pid for pid in pids() if odd["MARKED"] in proc(pid, "cmdline")]
    (lab / "go").touch()
    local, remote = (job.ends().said()[rank] for rank in (0, 1))
    assert {name: local.get(name) for name in env} == env
    expected = variables(own) | SETTINGS | odd | usable | {"PGPASSWORD": "123456"}
    assert {name: remote[name] for name in env if name in remote and name != "LC_PAPER"} == expected
    [kept] = re.findall(r"node1: it keeps its own (.*), since", job.err)
    assert set(re.findall(r"[A-Z_]+", kept)) == set(of_head)
    assert odd["MARKED"] not in job.err + json.dumps(job.report)

    plan = lab.command(*options, "--dry-run", "train.py", env=env).out
    listed = re.split(r"(?m)^ *(?:forwards|if usable|leaves out|as secret|option) ", plan)[1:5]
    forwards, if_usable, leaves_out, as_secret = (set(each.split()) & env.keys() for each in listed)
    assert forwards == {*SETTINGS, *odd, *of_head, "GLOO_SOCKET_IFNAME"}
    assert if_usable == {*usable, *unusable} - forwards
    assert leaves_out == left_out.keys() - SECRETS.keys()
    assert as_secret == SECRETS.keys() - {"PGPASSWORD"}


def test_a_host_that_is_set_up_differently_keeps_its_own_software_and_folders(hosts):
    lab = hosts(1)
    (lab.state / "bashrc").write_text("export HF_HOME=/tmp OUT=/tmp")
    sent = {"OUT": str(lab / "runs/new"), "DATA": "/Users/me/data"}
    env = variables("PYENV_VERSION=2.1 LD_PRELOAD=libm.so.6 HF_HOME=/Users/me/hf") | sent
    said = lab.command("exec", "--hosts", "node1,", "--", "printenv", env=env).out
    got = dict(re.findall(r"\] (\w+)=(.*)", said))
    assert {name: got[name] for name in env if name in got} == {"HF_HOME": "/tmp", **sent}


@pytest.mark.parametrize("how", [(), ("--hostfile", "one"), ("--hostfile", "two", "--num_nodes", 1)])
def test_deepspeeds_file_is_not_read_on_one_machine(here, how):
    here.write(".deepspeed_env", "https_proxy=127.0.0.1:9\nTMPDIR=/scratch/job_1\nno line that could be read")
    here.write("one", "localhost slots=1")
    here.write("two", "localhost slots=1\nother slots=1")
    job = here.spawn(LAUNCH, "deepspeed", *how, here.script(SHOW_ENV)).ends()
    assert not job.said()[0].keys() & {"https_proxy", "TMPDIR"}
    assert ".deepspeed_env has no effect" in job.err


def test_deepspeeds_file_is_filled_in_by_each_hosts_bash(hosts):
    lab = hosts(2)
    lab.write(".deepspeed_env", "V=/s/$HOSTNAME/${UID}\nA=1\nB=$A$UNSET\nC=$(\nA=2\nC=\\$HOME\nD=a\\\\b")
    lab.script("print(json.dumps([os.environ[name] for name in 'VBCD']))")
    job = lab.launch("deepspeed", "--hosts", "node[1-2]:1", "train.py", env={"HOSTNAME": "head"})
    assert job.said() == {rank: [f"/s/node{rank + 1}/0", "2", "$HOME", "a\\b"] for rank in (0, 1)}
    lab.write("home/my.env", "V=home\nB=home")
    lab.write("my.env", '# comment\n\nexport B="two \\"words\\""\nC=\'$HOME\'\nD=\n')
    env = {"HOME": str(lab / "home"), "DS_ENV_FILE": "my.env"}
    job = lab.launch("deepspeed", "--hosts", "node[1-2]:1", "train.py", env=env)
    assert job.said()[1] == ["home", 'two "words"', "$HOME", ""]
    lab.write(".deepspeed_env", "BROKEN=$(hush")
    said = lab.launch("deepspeed", "--hosts", "node[1-2]:1", "train.py", status=125).err
    assert "value of BROKEN" in said
    assert "hush" not in said
