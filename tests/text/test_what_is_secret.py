"""What counts as a secret."""

import shlex

import pytest

from launcher.config.job import build


@pytest.mark.parametrize(
    "line",
    [
        "--hub_token SECRET", "--hub-token=SECRET", "wandb.api_key=SECRET", "+db.password=SECRET", "--wandb_key SECRET",
        "--aws_secret_access_key SECRET", "--url https://ann:SECRET@example.invalid/x",
        "--config '{\"token\": \"SECRET\"}'",
        "--wandbApiKey SECRET",
        "--anything hf_SECRETabcdefghijklmnopqrstuv", "--header 'Authorization: Bearer SECRETabcdef'",
    ],
)  # fmt: skip
def test_an_argument_that_is_one(line):
    job = build("train.py", shlex.split(line), {})
    assert "SECRET" not in job.command + job.title_with_args
    assert "SECRET" in "".join(job.args)


def test_arguments_that_are_none():
    line = (
        "--max_tokens 4096 --tokenizer llama --pad_token '<pad>' --text_key content --use_auth_token True"
        " --eosToken '</s>' --token --verbose --credentials /etc/creds.json sort_key=length"
    )
    assert build("train.py", shlex.split(line), {}).command == f"launch train.py {line}"


def test_values_of_variables_in_a_message(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "exported-token-of-some-length")
    env = ["A=quoted-value", "SEED=123456", "DATA=/data/corpus", "NCCL_DEBUG=VERSION", "API_KEY=k3y!"]
    secrets = build("train.py", [], {"env": env, "setup": "export B='set up'"}).secrets
    assert secrets.mask_message("'quoted-value', k3y!, set up, exported-token-o...") == (
        "'${A}', ${API_KEY}, ${B}, ${HF_TOKEN}..."
    )
    harmless = "seed 123456 has no /data/corpus; try NCCL_DEBUG=VERSION, or unquoted-values"
    assert secrets.mask_message(harmless) == harmless
    assert secrets.mask_lines(b"quoted-value exported-token-of-some-length") == b"quoted-value ${HF_TOKEN}"
