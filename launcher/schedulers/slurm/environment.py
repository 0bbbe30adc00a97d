"""What Slurm's environment variables say about the job that this process is in.

They are listed under "output environment variables" in sbatch(1) and srun(1). A *step* is one call of srun within a
job, and its *tasks* are the processes that it starts.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping

from ...config.variables import parsed
from ...text import ranges
from .. import ancestry

STEP_DAEMON = "slurmstepd"
_SPECIAL_STEPS = 0xFFFFFFF0  # the ids of the batch, interactive and extern steps lie above this


class Environment:
    """The job and the step that a set of variables describes. Outside of Slurm, all is empty or None."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def _number(self, name: str) -> int:
        value = self._environ.get(name, "")
        return int(value) if value.isdecimal() else 0

    def _nodes(self, name: str) -> list[str]:
        return parsed(self._environ, ranges.expand, name) or []

    @property
    def job_id(self) -> str | None:
        """Slurm's id of the job. For the last task of an array, this is also the id of the whole array."""
        return self._environ.get("SLURM_JOB_ID")

    @property
    def task_id(self) -> str | None:
        """Its place in an array, as in 1234_7."""
        array, task = self._environ.get("SLURM_ARRAY_JOB_ID"), self._environ.get("SLURM_ARRAY_TASK_ID")
        return f"{array}_{task}" if array and task else None

    @property
    def own_id(self) -> str:
        """The id that names this job alone."""
        return self.task_id or self.job_id or ""

    @property
    def array_size(self) -> int | None:
        return self._number("SLURM_ARRAY_TASK_COUNT") or None

    @property
    def is_first_of_its_array(self) -> bool:
        """A job that is in no array counts as the first."""
        return self._environ.get("SLURM_ARRAY_TASK_ID") == self._environ.get("SLURM_ARRAY_TASK_MIN")

    @property
    def requeues(self) -> int:
        return self._number("SLURM_RESTART_COUNT")

    @property
    def components(self) -> list[list[str]]:
        """The nodes of each part of a heterogeneous job. Any other job is its only part."""
        suffixes = [f"_HET_GROUP_{index}" for index in range(self._number("SLURM_HET_SIZE"))] or [""]
        return [self._nodes("SLURM_JOB_NODELIST" + suffix) for suffix in suffixes]

    @property
    def nodes(self) -> list[str]:
        return [name for component in self.components for name in component]

    @property
    def own_node(self) -> str | None:
        """The name of this node. It is None in a shell of salloc's, which runs on the login node."""
        return self._environ.get("SLURMD_NODENAME")

    @property
    def tasks(self) -> int:
        return self._number("SLURM_NTASKS")

    @property
    def gives_gpus_by_task(self) -> bool:
        """Whether a step would share the GPUs out among its tasks, and not give each task all of its node's."""
        by_option = bool(self._environ.keys() & {"SLURM_GPUS", "SLURM_GPUS_PER_TASK"})
        return by_option or "gpu" in self._environ.get("SLURM_TRES_PER_TASK", "")

    @property
    def in_a_container(self) -> bool:
        """Whether this process is in a container, which the tasks of an srun from here would be outside of."""
        return bool(self._environ.keys() & {"APPTAINER_CONTAINER", "SINGULARITY_CONTAINER", "ENROOT_PID"})

    @property
    def in_a_step(self) -> bool:
        """Whether srun has started this process, or one above it.

        A shell from `srun --pty` is in a step too, but it does not count: its user means the whole allocation.
        """
        if not self._environ.get("SLURM_STEP_ID", "").isdecimal() or self.step_id >= _SPECIAL_STEPS:
            return False
        return not (self._step_is_the_submitters() or self._is_in_srun_pty())

    def _step_is_the_submitters(self) -> bool:
        """Tell whether the step's variables are left over from where the job was submitted.

        sbatch and salloc pass them on, and Slurm replaces only those that it sets for the new job. The daemon above
        this process shows in its title what it really runs, as in "slurmstepd: [1234.batch]".
        """
        found = ancestry.first_of_the_job([STEP_DAEMON])
        if found and (title := re.search(r"\[(\d+)\.(\w+)", ancestry.title(found[0]))):
            own_ids = {value for name, value in self._environ.items() if name.startswith("SLURM_JOB_ID")}
            return title[1] not in own_ids or not title[2].isdecimal()
        # /proc may hide other users' processes, such as the daemon. A step with nodes outside this job is still known
        # to be the submitter's.
        return bool(self.nodes) and not set(self.step_nodes) <= set(self.nodes)

    def _is_in_srun_pty(self) -> bool:
        """Tell whether this process runs under `srun --pty`.

        SLURM_PTY_PORT may be left over from the submitter too, so there also has to be a terminal.
        """
        processes = os.getpid(), self._number("SLURM_TASK_PID")
        return "SLURM_PTY_PORT" in self._environ and any(map(ancestry.has_a_terminal, processes))

    @property
    def step_id(self) -> int:
        return self._number("SLURM_STEP_ID")

    @property
    def step_nodes(self) -> list[str]:
        return self._nodes("SLURM_STEP_NODELIST")

    @property
    def step_tasks(self) -> int:
        return self._number("SLURM_STEP_NUM_TASKS") or len(self.step_nodes)

    @property
    def node_index(self) -> int:
        """This node's place among those of the step."""
        return self._number("SLURM_NODEID")

    @property
    def task_index(self) -> int:
        return self._number("SLURM_PROCID")
