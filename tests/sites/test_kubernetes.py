"""examples/kubernetes.yaml, on a real Kubernetes from scripts/kubernetes."""

import json
import os
import shutil
import subprocess
import sysconfig
import tempfile
import textwrap
from importlib import metadata
from pathlib import Path

import pytest
import yaml
from harness import EXAMPLES, PRELUDE, ROOT, wait_until
from samples import trained_weights

PACKAGES = "torch", "numpy", "typing_extensions", "sympy", "mpmath", "networkx", "fsspec", "filelock"
SAVES = """
    def save(*_):
        print("saving"); wait_for("/tmp/go"); print("saved"); sys.exit()
    signal.signal(signal.SIGTERM, save)
    print("up in", os.environ["LAUNCH_RUN_ID"]); time.sleep(999)
"""


def control(*words, text=None, check=True):
    env = {"PATH": f"{ROOT}/.venv-conda-kubernetes/bin:/usr/sbin:/usr/bin", "KUBERNETES": f"t{os.getpid()}"}
    done = subprocess.run([ROOT / "scripts/kubernetes", *words], env=env, input=text, capture_output=True, text=True)
    assert done.returncode == 0 or not check, done.stderr
    return done.stdout


def lay_out_the_image(root):
    site = root / "usr/lib/python3/dist-packages"
    shutil.copytree(ROOT / "launcher", site / "launcher")
    shutil.copytree(EXAMPLES, root / "examples")
    tops = {file.parts[0] for name in PACKAGES for file in metadata.files(name)} - {"..", "__pycache__"}
    subprocess.run(["cp", "-a", *tops, site], cwd=sysconfig.get_path("purelib"), check=True)
    for unused in ("include", "test"):
        shutil.rmtree(site / "torch" / unused, ignore_errors=True)
    libraries = Path("/usr/lib") / sysconfig.get_config_var("MULTIARCH")
    (root / libraries.relative_to("/")).mkdir()
    for name in ("libstdc++.so.6", "libgcc_s.so.1", "libdl.so.2", "libpthread.so.0", "librt.so.1"):
        shutil.copy(libraries / name, root / libraries.relative_to("/"))
    (root / "usr/bin").mkdir()
    (root / "usr/bin/launch").write_text("#!/usr/bin/python3\nfrom launcher.cli.main import main\nmain()\n")
    (root / "usr/bin/launch").chmod(0o755)
    (root / "etc").mkdir()
    (root / "etc/passwd").write_text("root:x:0:0::/root:/bin/sh\n")


@pytest.fixture(scope="module")
def kubernetes():
    try:
        control("up")
        with tempfile.TemporaryDirectory(dir="/var/tmp") as root:
            os.chmod(root, 0o755)
            lay_out_the_image(Path(root))
            control("image", "launch", root)
        control("ctl", "create", "secret", "generic", "launch-token", "--from-literal=token=test")
        yield
    finally:
        control("down")


class Job:
    """The example's, with the test's image and no retries."""

    def __init__(self):
        self.service, self.manifest = yaml.safe_load_all((EXAMPLES / "kubernetes.yaml").read_text())
        self.manifest["spec"]["backoffLimit"] = 0
        self.pod = self.manifest["spec"]["template"]["spec"]
        self.container = self.pod["containers"][0]
        self.container |= {"image": "localhost/launch:latest", "imagePullPolicy": "Never"}

    def start(self, script=None):
        items = [self.service, self.manifest]
        if script:
            data = {"train.py": PRELUDE + textwrap.dedent(script)}
            items.insert(0, {"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "train"}, "data": data})
            self.pod["volumes"].append({"name": "code", "configMap": {"name": "train"}})
            self.container["volumeMounts"].append({"name": "code", "mountPath": "/code"})
            self.container["command"] = [*self.container["command"][:4], "/code/train.py"]
        control("ctl", "apply", "-f", "-", text=json.dumps({"apiVersion": "v1", "kind": "List", "items": items}))

    def pods(self, index):
        listed = json.loads(control("ctl", "get", "pods", "--sort-by=.metadata.creationTimestamp", "-o", "json"))
        return [pod for pod in listed["items"] if pod["spec"]["hostname"] == f"train-{index}"]

    def name(self, index, generation=0):
        return wait_until(lambda: self.pods(index)[generation:], f"pod {index}")[0]["metadata"]["name"]

    def log(self, name):
        return control("ctl", "logs", name, check=False)

    def sees(self, name, text):
        wait_until(lambda: text in self.log(name), lambda: f"{text!r} in {name}: {self.log(name)}", 200)
        return self.log(name)

    def status(self, index):
        def ended():
            states = self.pods(index)[0]["status"].get("containerStatuses", ())
            return states and states[0]["state"].get("terminated")

        return wait_until(ended, lambda: self.log(self.name(index)), 200)["exitCode"]

    def keep_going(self):
        """Or the first pod that fails has the other one deleted, with its log."""
        del self.manifest["spec"]["backoffLimit"]
        self.manifest["spec"]["backoffLimitPerIndex"] = 0


@pytest.fixture
def job(kubernetes):
    yield Job()
    control("ctl", "delete", "--ignore-not-found", "job/train", "service/train", "configmap/train")
    control("ctl", "delete", "pods", "--all", "--grace-period=1")


def test_the_example_trains(job):
    job.manifest["spec"]["backoffLimit"] = 4
    job.start()
    assert [job.status(0), job.status(1)] == [0, 0], job.log(job.name(0)) + job.log(job.name(1))
    trained_weights(job.log(job.name(1)) + job.log(job.name(0)), 2)


def test_a_deleted_pod_saves_and_its_replacement_waits_its_turn(job):
    job.manifest["spec"]["backoffLimit"] = 4
    job.start(SAVES)
    first, second = job.name(0), job.name(1)
    for name in (first, second):
        job.sees(name, "up in")
    control("ctl", "delete", "pod", "--wait=false", second)
    job.sees(first, "saving")
    replacement = wait_until(lambda: {pod["metadata"]["name"] for pod in job.pods(1)} - {second}).pop()
    job.sees(replacement, "waiting for train-0.train")
    for name in (first, second):
        control("ctl", "exec", name, "--", "touch", "/tmp/go")
    assert "saved" in job.sees(first, "the job was stopped by SIGTERM on train-1")
    job.sees(replacement, "up in")


def test_the_other_pods_say_which_one_was_deleted(job):
    job.keep_going()
    job.start("print('up'); time.sleep(999)")
    job.sees(job.name(1), "] up")
    control("ctl", "delete", "pod", "--wait=false", job.name(0))
    job.sees(job.name(1), "the job was stopped by SIGTERM on train-0")


def test_a_pods_memory_limit_is_not_called_the_machines(job):
    job.keep_going()
    job.container["resources"]["limits"]["memory"] = "256Mi"
    job.start("hoard = b'x' * (RANK << 30); time.sleep(999)")
    assert job.status(0) == 137
    assert (
        "rank 1 on train-1 was killed by SIGKILL (exit status -9): the job is out of memory, at a limit of 256 MiB"
        in (job.log(job.name(0)))
    )


@pytest.mark.parametrize("has_tmp", [True, False])
def test_a_read_only_root(job, has_tmp):
    job.keep_going()
    job.container["securityContext"] = {"readOnlyRootFilesystem": True}
    job.container["volumeMounts"] = job.container["volumeMounts"][: 1 + has_tmp]
    job.start("pass")
    assert job.status(0) == (0 if has_tmp else 125)
    log = job.log(job.name(0))
    assert ("mount an emptyDir at /tmp" in log, "ssh" in log) == (not has_tmp, False)


def test_the_variables_of_an_elastic_pytorchjob(job):
    told = {"NNODES": "1:2", "NPROC_PER_NODE": "2", "RDZV_BACKEND": "c10d", "RDZV_ENDPOINT": "train-0.train:23456"}
    job.container["env"] += [{"name": f"PET_{name}", "value": value} for name, value in told.items()]
    job.container["command"][1:4] = ["--quiet"] * 3
    job.start("print('one of', os.environ['WORLD_SIZE'])")
    assert [(job.status(index), job.log(job.name(index)).count("one of 4")) for index in (0, 1)] == [(0, 2)] * 2
