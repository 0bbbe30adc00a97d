"""Secrets reach the job, and nothing that launch stores, shows to other users or sends in the clear."""

import gzip
import socket
import ssl
import sys
import tempfile
import threading

import pytest
from harness import wait_until
from samples import IDLE

from launcher.node.wire.tunnel import Tunnel
from launcher.runtime.detach.certificate import make_credentials


def command_lines(place):
    return "\n".join(place.processes().values())


def test_they_are_in_no_record_report_notification_or_command_line(here):
    here.script("""
        assert sys.argv[1:] == ["--hub_token", "SECRET-1", "--lr", "3"]
        print("up", sys.argv); wait_for("go")
        raise ValueError(f"\\x1b[31m{sys.argv[2]} and {os.environ['A']} were refused")
    """)
    notify = 'cat >>told; echo "$LAUNCH_MESSAGE" >>message; touch notifying'
    notify += "; until test -e done; do sleep .1; done # SECRET-3"
    options = "--env", "A=SECRET-2", "--max-restarts", 1, "--notify", notify
    job = here.start(*options, "train.py", "--hub_token", "SECRET-1", "--lr", 3).sees("] up")
    shown = command_lines(here) + here.command("ps").out + here.command("ps", "--json").out
    (here / "go").touch()
    wait_until((here / "notifying").exists)
    shown += command_lines(here)
    (here / "done").touch()
    assert job.ends(1).verdict["summary"].endswith("... and ${A} were refused")
    assert "train.py --hub_token ... --lr 3" in job.report["command"]
    stored = [job.report_path, here / "told", here / "message", *here.path.glob(".state/launch/runs/*/*.json")]
    assert "SECRET" not in shown + "".join(path.read_text() for path in stored)
    assert b"SECRET-1" not in gzip.decompress((here / job.report["log"]).read_bytes())
    assert "\x1b" not in (here / "message").read_text()


def test_they_are_in_no_batch_script_and_no_command_line_on_the_node(slurm):
    lab = slurm()
    lab.script("print(json.dumps([sys.argv[2], os.environ['A'], [n for n in os.environ if 'HIDDEN' in n]]))\n" + IDLE)
    words = "--notify", "echo SECRET >notified", "--setup", "export A=SECRET", "train.py", "--hub_token", "SECRET"
    job = lab.start("sbatch", "--wait", *words).sees("] up")
    assert "SECRET" not in lab.sh("head", "scontrol write batch_script 1 -; scontrol show job 1") + lab.control("ps")
    (lab / "go").touch()
    assert job.ends().said() == {0: ["SECRET", "SECRET", []]}
    assert (lab / "notified").read_text() == "SECRET\n"
    lab.write("saved", lab.command("sbatch", "--dry-run", *words).out)
    assert "submit the job with launch sbatch" in lab.spawn("bash", "saved").ends(2).err


CAPTURE = """
    import socket
    wire = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3)); wire.bind(("eth0", 0)); print("capturing")
    with open("captured", "wb", buffering=0) as file:
        while True: file.write(wire.recv(1 << 16))
"""


def test_a_detached_jobs_output_crosses_the_network_encrypted(hosts):
    lab = hosts(2)
    lab.spawn(sys.executable, "-u", lab.script(CAPTURE, "capture.py"), host="node2").sees("capturing")
    lab.command("--detach", "--hosts", "node[1-2]", lab.script("for _ in range(2000): print('in the', 'clear' * 100)"))
    assert lab.command("attach").out.count("in the clear") == 4000
    captured = (lab / "captured").read_bytes()
    assert b'"type":"knock"' in captured  # so that is the link
    assert b"clearclear" not in captured


def test_an_agent_trusts_only_its_own_runs_certificate():
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    with tempfile.NamedTemporaryFile("w") as file:
        print(*make_credentials(), sep="", file=file, flush=True)
        context.load_cert_chain(file.name)
    ours, theirs = socket.socketpair()
    impostor = Tunnel(context, is_the_server=True)
    answer = threading.Thread(
        target=lambda: (impostor.receive(theirs.recv(9999)), theirs.sendall(impostor.take_outgoing()))
    )
    answer.start()
    with ours, theirs, pytest.raises(ssl.SSLCertVerificationError):
        Tunnel.to_the_holder_of(make_credentials().certificate, ours)
