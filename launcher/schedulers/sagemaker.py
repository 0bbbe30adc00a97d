"""Amazon SageMaker's training jobs, which start the entry point once on every host.

The platform lists the hosts in resourceconfig.json. Its training toolkit, which most images have, repeats that in the
SM_ variables. See https://docs.aws.amazon.com/sagemaker/latest/dg/your-algorithms-training-algo-running-container.html.
"""

from __future__ import annotations

import json
import os

from ..config import parsers
from ..config.hosts.hostfile import Host
from ..config.hosts.selection import is_this_machine
from ..config.job import Job
from ..config.variables import in_a_rank
from ..errors import LaunchError
from .base import Copies, Scheduler

RESOURCE_CONFIG = "/opt/ml/input/config/resourceconfig.json"


class SageMaker(Scheduler):
    """One host of a training job. The hosts meet at the first of them."""

    name = "SageMaker"

    def is_around(self) -> bool:
        has_only_the_file = "TRAINING_JOB_NAME" in self.environ and os.path.exists(RESOURCE_CONFIG)
        return ("SM_HOSTS" in self.environ or has_only_the_file) and not in_a_rank(self.environ)

    def _hosts(self) -> tuple[list[str], str | None]:
        """Return the hosts and this one's name. Of several instance groups, each is a job of its own."""
        source = "SM_HOSTS" if "SM_HOSTS" in self.environ else RESOURCE_CONFIG
        try:
            if "SM_HOSTS" in self.environ:
                of_the_group = json.loads(self.environ.get("SM_CURRENT_INSTANCE_GROUP_HOSTS") or "[]")
                hosts, own = of_the_group or json.loads(self.environ["SM_HOSTS"]), self.environ.get("SM_CURRENT_HOST")
            else:
                with open(RESOURCE_CONFIG, "rb") as file:
                    config = json.load(file)
                hosts, own = config["hosts"], config["current_host"]
                groups = (group["hosts"] for group in config.get("instance_groups", ()))
                hosts = next((group for group in groups if own in group), hosts)
            if not (hosts and isinstance(hosts, list)):
                raise ValueError
            return [parsers.address(name) for name in hosts], own
        except (OSError, ValueError, KeyError, TypeError):
            raise LaunchError(f"{source} has no JSON list of hosts, as SageMaker writes it. Use --hosts.") from None

    def count_copies(self) -> int:
        return len(self._hosts()[0])

    def copies(self, job: Job) -> Copies:
        names, own = self._hosts()
        if (own := own or next(filter(is_this_machine, names), None)) not in names:
            raise LaunchError("SM_CURRENT_HOST does not name one of SM_HOSTS. Set it, or use --hosts.")
        return Copies((len(names),) * 2, names.index(own), names[0], hosts=[Host(name, name) for name in names])
