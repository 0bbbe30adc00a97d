"""The names of the environment variables that launch sets for its processes, such as RANK and MASTER_ADDR.

They are taken out of an inherited environment: a job that is started from inside another must not get that job's.
"""

import re

_NAMES = (
    r"(LOCAL_|GROUP_|ROLE_|NODE_|CROSS_)?RANK|(LOCAL_|GROUP_|ROLE_)?WORLD_SIZE|(LOCAL|CROSS)_SIZE|ROLE_NAME"
    r"|MASTER_(ADDR|PORT)|TORCHELASTIC_(RUN_ID|RESTART_COUNT|MAX_RESTARTS|USE_AGENT_STORE|ERROR_FILE)"
    r"|OMPI_COMM_WORLD_LOCAL_RANK|LAUNCH_(TOKEN|DIAL|RUN_ID|QUEUED_(RUN|CODE)|PREPARE_DIR|(VALUE|HIDDEN)_\w+)"
)


def is_set_by_launch(name: str) -> bool:
    return bool(re.fullmatch(_NAMES, name))
