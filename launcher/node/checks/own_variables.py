"""The names of the environment variables that launch sets for its processes, such as RANK and MASTER_ADDR.

They are taken out of an inherited environment: a job that is started from inside another must not get that job's.
The variables that describe a login are listed here too, since they must not be passed on either.
"""

import re

_SET_BY_LAUNCH = (
    r"(LOCAL_|GROUP_|ROLE_|NODE_|CROSS_)?RANK|(LOCAL_|GROUP_|ROLE_)?WORLD_SIZE|(LOCAL|CROSS)_SIZE|ROLE_NAME"
    r"|MASTER_(ADDR|PORT)|TORCHELASTIC_(RUN_ID|RESTART_COUNT|MAX_RESTARTS|USE_AGENT_STORE|ERROR_FILE)"
    r"|OMPI_COMM_WORLD_LOCAL_RANK|LAUNCH_(TOKEN|DIAL|RUN_ID|QUEUED_(RUN|CODE)|PREPARE_DIR|(VALUE|HIDDEN)_\w+)"
)
_OF_ONE_LOGIN = (
    r"_|HOME|USER(NAME)?|LOGNAME|MAIL|SHELL|SHLVL|(OLD)?PWD|HOST(NAME)?|DISPLAY|TERM|TMUX.*"
    r"|XDG_RUNTIME_DIR|(SSH|XDG_SESSION|DBUS|SLURM|SLURMD|LAUNCH|BASH_FUNC|PDSH)_.*"
)


def describes_a_login(name: str) -> bool:
    """Tell whether sshd, a shell or Slurm sets a variable on each node. Its value must not go to another node."""
    return bool(re.fullmatch(_OF_ONE_LOGIN, name))


def is_set_by_launch(name: str) -> bool:
    return bool(re.fullmatch(_SET_BY_LAUNCH, name))
