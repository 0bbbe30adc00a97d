"""Deciding which of the launcher's environment variables are sent to a host that does not inherit them, as over SSH.

A rank there should have what a rank here has. So all are sent, apart from those that would be false on another host,
and secrets that training does not usually need. Each host then sets aside those that name something which it lacks:
see node/checks/fitting.py.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping

from ..node.checks.fitting import depends_on_the_host
from ..node.checks.own_variables import is_set_by_launch, is_set_by_slurm
from ..text.secrets import holds_a_secret
from .variables import in_kubernetes

# The variables of the tools of training. They are sent even if they are secrets, such as HF_TOKEN and WANDB_API_KEY.
_USUAL_FAMILIES = (
    r"(HTTPS?|NO|ALL)_PROXY|(https?|no|all)_proxy"
    r"|(PYTHON|PYTORCH|TORCH|NCCL|CUDA|CUDNN|CUBLAS|NVTE|NVSHMEM|TRITON|GLOO|UCX|MV2|MLFLOW|WANDB|HUGGING).*"
    r"|(CONDA|HF|TRANSFORMERS|DATASETS|TOKENIZERS|ACCELERATE|FSDP|DS|DEEPSPEED|PL|LIGHTNING|HYDRA|COMET|NEPTUNE|CLEARML"
    r"|OMP|MKL|OPENBLAS|KMP|FI|OFI|RCCL|HIP|HSA|ROCM|MIOPEN|XLA|JAX|TF|ONEFLOW|TQDM|FLASH_ATTENTION)_.*"
)
_NEVER_SENT = "|".join((
    # A login, and its shell.
    r"_|HOME|USER(NAME)?|LOGNAME|MAIL|SHELL|SHLVL|(OLD)?PWD|E?UID|PPID|IFS|CDPATH|PS[0-4]|PROMPT_COMMAND|SHELLOPTS"
    r"|BASHOPTS|HIST(FILE|SIZE|FILESIZE|CONTROL|TIMEFORMAT)|KRB5CCNAME|MOTD_SHOWN|INVOCATION_ID|JOURNAL_STREAM"
    r"|NOTIFY_SOCKET|MANAGERPID|(SSH|SUDO|PDSH|BASH_FUNC|DBUS|SYSTEMD|LISTEN|GPG|DIRENV|_OLD_VIRTUAL)_.*"
    r"|LAUNCH_(?!NODE_DIR$).*",
    # Its terminal, editor and desktop.
    r"TERM|TERM(CAP|INFO.*|_PROGRAM.*|_SESSION_ID)|COLORTERM|COLUMNS|LINES|LS_COLORS|LESS(OPEN|CLOSE)|TMUX.*|STY|WINDOWID"
    r"|(WAYLAND_)?DISPLAY|XAUTHORITY|SESSION_MANAGER|DESKTOP_SESSION|BROWSER|GIT_ASKPASS|JPY_.*|WSL.*|ZELLIJ.*"
    r"|XDG_(?!(CACHE|CONFIG|DATA)_HOME$).*|(VSCODE|GNOME|KDE|VTE|KITTY|ITERM|__CF|XPC|DYLD)_.*|__CFBundleIdentifier",
    # A machine: its name, its scratch folder and its devices.
    r"HOST(NAME|TYPE)?|(OS|MACH)TYPE|TE?MP(DIR)?|(MY_|K8S_)?(POD_(NAME|IP|UID)|NODE_(NAME|IP))|(.*_)?HOST_IP"
    r"|.*_VISIBLE_(DEVICES|MODULES|CORES|CHIPS)\d*|GPU_DEVICE_ORDINAL|ZE_AFFINITY_MASK|CUDA_MPS_.*|NCCL_HOSTID"
    r"|TPU_WORKER_ID|SM_CURRENT_HOST|RUNPOD_(POD_.*|PUBLIC_IP|TCP_PORT_.*)|KUBERNETES_.*|JOB_COMPLETION_INDEX",
    # One task of a scheduler or of mpirun, or one running program. Open MPI's other OMPI_MCA_* are a user's settings.
    r"OMPI_(?!MCA_(?!orte|ess|pmix|prte|initial_wdir)|ALLOW_RUN_AS_ROOT).*|(PMI|PMIX|PRTE|PALS|MV2_COMM_WORLD)_.*"
    r"|MPI_LOCAL\w+|HYDRA_CONTROL_FD|(JSM_NAMESPACE|FLUX_TASK|LSF_PM)_.*|PBS_(V?NODENUM|TASKNUM|MOMPORT)"
    r"|SGE_JOB_SPOOL_DIR|PET_NODE_RANK|WANDB_SERVICE|TORCHELASTIC_.*|UV_RUN_RECURSION_DEPTH",
))  # fmt: skip
# These are true on the other nodes of a batch job, and no further. Where a module counts as loaded, `module load` does
# nothing. Half of a cloud's credentials would keep a host from using its own.
_OF_ONE_CLUSTER = (
    r"LOADEDMODULES.*|_LMFILES_.*|_ModuleTable.*|MODULE(PATH.*|SHOME|S_.*|_VERSION.*)|(_*LMOD|__MODULES)_.*|.*_modshare"
    r"|BASH_ENV|FPATH|container|(APPTAINER|SINGULARITY)_(CONTAINER|NAME|ENVIRONMENT|COMMAND)|ENROOT_PID"
    r"|NVIDIA_(REQUIRE_.*|DRIVER_CAPABILITIES)|AWS_(ROLE_ARN|WEB_IDENTITY_TOKEN_FILE|CONTAINER_.*)"
    r"|AZURE_(CLIENT_ID|FEDERATED_TOKEN_FILE)"
)
# What Kubernetes gives a pod for each service: see `FromServices` in pkg/kubelet/envvars/envvars.go.
_OF_A_SERVICE = r".*_SERVICE_(HOST|PORT(_\w+)?)=.*|.*_PORT_\d+_(TCP|UDP|SCTP)(_\w+)?=.*|.*_PORT=(tcp|udp|sctp)://.*"


def is_portable(name: str) -> bool:
    """Tell whether a variable could mean the same on another host, or in another job."""
    return not (re.fullmatch(_NEVER_SENT, name) or is_set_by_launch(name) or is_set_by_slurm(name))


def pick(environ: Mapping[str, str], in_a_batch_job: bool, with_secrets: bool = False) -> dict[str, str]:
    """Return the variables that are sent. A batch job's nodes get its secrets too, as they would from its scheduler."""
    in_a_pod = in_kubernetes(environ)

    def is_sent(name: str, value: str) -> bool:
        if not is_portable(name):
            return False
        if in_a_batch_job:
            return True
        if re.fullmatch(_OF_ONE_CLUSTER, name) or (in_a_pod and re.fullmatch(_OF_A_SERVICE, f"{name}={value}")):
            return False
        return with_secrets or bool(re.fullmatch(_USUAL_FAMILIES, name)) or not holds_a_secret(name, value)

    return {name: value for name, value in environ.items() if is_sent(name, value)}


def summary(environ: Mapping[str, str], sent: Collection[str], given: Collection[str]) -> dict[str, set[str]]:
    """Sort the names of the variables under the headings of --dry-run. Those that the user has `given` are in none."""
    names = environ.keys() - set(given)
    doubtful = set(filter(depends_on_the_host, names.intersection(sent)))
    left_out = names.difference(sent)
    secrets = {name for name in left_out if holds_a_secret(name, environ[name])}
    return {
        "forwards": names.intersection(sent) - doubtful,
        "  if usable": doubtful,
        "leaves out": left_out - secrets,
        "  as secret": secrets,
    }
