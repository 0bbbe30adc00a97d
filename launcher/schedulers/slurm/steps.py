"""Planning the calls of srun, or *steps*, that start one agent on each node with all of the job's share of that node.

One step does for most jobs. Nodes with different numbers of GPUs need a step each, and so do the components of a
heterogeneous job.
"""

from __future__ import annotations

from typing import NamedTuple

from ...config.plan import Plan
from ...errors import LaunchError
from .environment import Environment


class Step(NamedTuple):
    nodes: list[str]
    component: int | None  # its component of a heterogeneous job, or None in any other job
    gpus: int  # on each node, or 0 for what the step inherits
    as_a_total: bool = False  # ask with --gpus for the whole step, and not with --gpus-per-node

    @property
    def options(self) -> list[str]:
        count = len(self.nodes)
        options = [f"--nodes={count}", f"--ntasks={count}", f"--nodelist={','.join(self.nodes)}"]
        if self.component is not None:
            options.append(f"--het-group={self.component}")
        if self.gpus:
            options.append(f"--gpus={self.gpus * count}" if self.as_a_total else f"--gpus-per-node={self.gpus}")
        return options

    def after_refusal(self, said: str) -> Step | None:
        """Return another way to ask for this step, if what srun has said calls for one.

        On uneven nodes, Slurm 22.05 takes the GPUs only as a total. Later ones refuse that, or never start it.
        """
        is_about_gpus = self.gpus and "Invalid generic resource" in said
        return self._replace(as_a_total=True) if is_about_gpus and not self.as_a_total else None


def for_plan(plan: Plan, slurm: Environment) -> list[Step]:
    """Return the steps that cover a plan's hosts: one for each component and number of GPUs.

    A step inherits --gpus and --gpus-per-task, which share GPUs out by task. Then it has to name its own count.
    """
    if slurm.gives_gpus_by_task and not plan.grant:
        raise LaunchError(
            "`scontrol show job` did not say how many GPUs each node has, and one task would get too few."
            " Try again, or ask for GPUs with --gpus-per-node."
        )
    components = slurm.components
    component_of = {name: index for index, names in enumerate(components) for name in names if components[1:]}
    gpus = plan.grant.gpus if plan.grant and plan.grant.by_task else {}
    alike: dict[tuple[int | None, int], list[str]] = {}
    for host in plan.hosts:
        alike.setdefault((component_of.get(host.name), gpus.get(host.name, 0)), []).append(host.name)
    return [Step(names, *share) for share, names in alike.items()]
