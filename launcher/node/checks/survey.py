"""The survey: all that an agent checks and works out on its node, once, before anything of the job runs.

It enters the working folder, builds the ranks' environment, finds their Python, decides how many ranks the node runs
and on which GPUs and CPUs, and gathers the `Facts` that the controller judges. The agent keeps the survey, and starts
preprocessing and ranks from it. A slot is the place for one rank on a node, numbered from 0.
"""

from __future__ import annotations

import contextlib
import os
import re
import resource
import socket
import sys
import threading
import time
from typing import TYPE_CHECKING, Callable

from ..freeze import packages
from ..rank.journal import canonical
from ..system import folder_use, forensics, network, programs
from ..system.digests import digest, file_digest
from ..system.private_dir import NodeError, node_dir
from ..system.procs import boot_id
from ..system.upkeep import TmpKeeper
from ..wire.facts import GPU_FIX, Disk, Facts, Shm, Versions
from ..wire.frames import NO_PYTHON_FIX
from ..wire.spec import Spec
from . import binding, counting, detaching, environment, infiniband
from .gpus import Gpus
from .health import HealthCheck
from .versions import read_versions

if TYPE_CHECKING:
    from ..freeze.holder import Holder

_FILES_PER_RANK = {"program": 2, "script": 5, "module": 5, "function": 6}  # the agent's ends of a rank's pipes
_FILES_OF_THE_AGENT = 32
_NO_PAGERS = dict.fromkeys(("PAGER", "GIT_PAGER", "MANPAGER", "SYSTEMD_PAGER"), "cat")  # a pager waits for a key


class Survey:
    """What this node offers the job that `spec` describes.

    Building one may block, and raises NodeError for a problem that rules out every other check. Problems that do not
    are collected in `trouble`, and remarks for the user in `notes`. `show` gets the output of `--setup`.

    `holder` holds back the files that have changed since the command was typed. It brings `env` up to date before
    preprocessing and each attempt.
    """

    def __init__(self, spec: Spec, agent_id: str, show: Callable[[bytes], object], holder: Holder | None) -> None:
        self.spec = spec
        self.upkeep = TmpKeeper(agent_id)  # puts the agent's files back if /tmp is cleaned
        self.trouble: list[NodeError] = []
        self.notes: list[str] = []
        self.withheld: list[str] = []  # the names of the variables that the launcher has, and the ranks lack
        if not spec.needs_cwd and not os.path.isdir(spec.cwd):
            spec.cwd = node_dir("exec")  # not the home folder, where a relative path might do harm
            self.notes.append(f"it lacks the current folder, so the command runs in {spec.cwd}")
        self._enter_folder()
        _check_patterns(spec)
        environment.raise_limits()
        setup_began = time.time()
        self.env, self.python = self._build_environment(agent_id, show)
        self.packages: dict[str, str] = {}  # the versions that the ranks' Python has, if they were asked for
        lister = threading.Thread(target=self._list_packages, args=(dict(self.env),), daemon=True)
        lister.start()
        self._held_back = holder.held_back if holder else {}
        if holder:
            holder.begin(self.env, self.upkeep.scratch, setup_began)
        needs_a_count = spec.slots in (None, "auto", "gpu") and not (spec.devices or spec.each_host)
        self.gpus = Gpus(self.env, self.python, needs_a_count, is_patient=spec.awaits_nvidia_smi)
        self.devices: list[str] = []  # the ranks' GPUs, as CUDA_VISIBLE_DEVICES would name them
        self._slots = self._choose_slots()
        self.ranks = len(self._slots)
        self._assign_gpus()
        self._check_open_files()
        self.cpus = self._plan_cpus(spec.bind) if spec.bind else []  # by local rank
        self.own_addresses = network.resolve(socket.gethostname()) if spec.distributed else []
        self.health = HealthCheck(self.gpus, self.devices, self.env)
        self.facts = self._gather_facts()
        if spec.detach:
            detaching.check_logout()
            self.facts.lead_python = detaching.python_for_the_lead(self.python)
        lister.join()

    def _list_packages(self, env: dict[str, str]) -> None:
        if self.spec.lists_packages and self.python:
            with contextlib.suppress(OSError, NodeError):
                self.packages = packages.versions(*packages.ask(self.python, env))

    def as_typed(self, path: str) -> str:
        """Return the path at which a file can be read as it was when the command was typed."""
        return self._held_back.get(canonical(os.path.abspath(path)), path) if self._held_back else path

    def _enter_folder(self) -> None:
        try:
            os.chdir(self.spec.cwd)
        except OSError as error:
            cause = "no such folder" if isinstance(error, FileNotFoundError) else f"{error.strerror}".lower()
            fix = "Copy the code there with --sync, or name another folder with --cwd."
            raise NodeError(f"{cause}: {self.spec.cwd}", fix) from None
        if not self.spec.each_host:
            with contextlib.suppress(OSError):
                folder_use.hold(".")  # so that no --sync changes the code under this job

    def _build_environment(self, agent_id: str, show: Callable[[bytes], object]) -> tuple[dict[str, str], str]:
        """Return the ranks' environment, and the path of their Python, which a job that runs a program may lack."""
        spec = self.spec
        env, python, self.withheld, notes = environment.build(spec, agent_id, show)
        self.notes += notes
        if spec.setup:  # it may have run for long enough that /tmp was cleaned meanwhile
            self.upkeep.restore()
        if spec.terminal.stdout:
            given = {setting.name for setting in spec.env}
            env.update({name: pager for name, pager in _NO_PAGERS.items() if name not in given})
        if spec.cwd_on_path:
            env["PYTHONPATH"] = ":".join(filter(None, (spec.cwd, env.get("PYTHONPATH"))))
        path = programs.which(python, env)
        if not path and spec.mode != "program":
            raise NodeError(f"no such Python: {python}", NO_PYTHON_FIX)
        return env, path

    @property
    def shares(self) -> list[str]:
        """Name the GPUs or slots that the job takes, so that two jobs on this host can notice an overlap.

        On a host without GPUs, slots count as limited only if the host was listed, as in a hostfile.
        """
        if self.gpus.visible:
            return [f"GPU {device}" for device in self.devices]
        return [f"slot {slot}" for slot in self._slots] if self.spec.is_listed else []

    def _choose_slots(self) -> list[int]:
        """Return the slots that get a rank: those that the user chose, or else one for each GPU, or a single one."""
        spec, found = self.spec, len(self.gpus.visible) or self.gpus.others
        wanted = spec.slots
        if self.gpus.fault and not spec.each_host and self._gpu_fault_matters():
            raise NodeError(self.gpus.fault, GPU_FIX)
        if wanted == "gpu" and not found:
            raise NodeError("no GPU is visible", "Give --nproc-per-node a number.")
        if not isinstance(wanted, int):
            cpus = len(os.sched_getaffinity(0))
            # A rank for each CPU would put dozens on a GPU that could not be counted.
            is_for_cpus = wanted == "cpu" or (wanted == "auto" and not (found or self.gpus.doubt))
            wanted = cpus if is_for_cpus else found or 1
        slots = spec.devices or [slot for slot in range(wanted) if slot not in spec.without]
        if not slots:
            raise NodeError("--exclude leaves it no slot", "Exclude the whole host instead.")
        return slots

    def _assign_gpus(self) -> None:
        """Set `devices` to the GPUs of the slots. Where the user chose slots, hide all other GPUs from the ranks."""
        spec, visible, slots = self.spec, self.gpus.visible, self._slots
        is_unknown = not (visible or self.gpus.is_counted)  # the ranks are then taken to use the first GPUs
        self.devices = list(map(str, range(len(slots)))) if is_unknown else visible[: len(slots)]
        # deepspeed reads slot N as GPU N, whatever is visible: see `main` in deepspeed/launcher/launch.py. launch does
        # the same if those GPUs are all visible. Otherwise it counts within the visible ones, and tells the user so.
        deepspeeds_gpus = list(map(str, slots)) if spec.pin_devices and self.gpus.restricted else []
        if spec.devices and deepspeeds_gpus and set(deepspeeds_gpus) <= set(visible):
            self.devices = deepspeeds_gpus
            self.env.update(self.mask(deepspeeds_gpus))
        elif spec.devices or spec.without or spec.pin_devices:
            if visible and max(slots) >= len(visible):
                cause = f"slot {max(slots)} was asked for, but only {len(visible)} GPUs are visible"
                raise NodeError(cause, "Slots count from 0, within CUDA_VISIBLE_DEVICES where that is set.")
            if visible or not self.gpus.restricted:
                self.devices = [visible[slot] if visible else str(slot) for slot in slots]
                self.env.update(self.mask(self.devices))
            is_chosen = (spec.devices or spec.without or spec.slots) and not (spec.scheduled and spec.distributed)
            if visible and is_chosen and deepspeeds_gpus and deepspeeds_gpus != self.devices:
                theirs, ours = ",".join(deepspeeds_gpus), ",".join(self.devices)
                self.notes.append(f"deepspeed would use GPUs {theirs}. launch keeps to {self.gpus.masks[0]}: {ours}")

    def mask(self, devices: list[str]) -> dict[str, str]:
        """Return the variables that show a process only these GPUs."""
        return dict.fromkeys(self.gpus.masks, ",".join(devices))

    def _gpu_fault_matters(self) -> bool:
        """Tell whether nvidia-smi's error rules out the job, which would use a lost GPU, or quietly get too few."""
        spec, gpus = self.spec, self.gpus
        if not gpus.listing.has_lost_one:
            is_a_cpu_node = gpus.listing.lacks_a_driver and not counting.has_nvidias_driver()
            return not gpus.count and (spec.slots == "gpu" or (spec.slots in (None, "auto") and not is_a_cpu_node))
        if gpus.restricted:
            return gpus.visible != gpus.named or not gpus.listing.cards
        counted = (
            [slot for slot in range(spec.slots) if slot not in spec.without] if isinstance(spec.slots, int) else []
        )
        slots = spec.devices or counted
        # The fault is harmless only if the slots are known, and each is still the GPU with its number.
        return not slots or any(gpus.visible[slot : slot + 1] != [str(slot)] for slot in slots)

    def _check_open_files(self) -> None:
        limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        needed = _FILES_PER_RANK[self.spec.mode] * self.ranks + _FILES_OF_THE_AGENT
        if 0 <= limit < needed:
            cause = f"{self.ranks} ranks need {needed} open files, and the limit (`ulimit -n`) is {limit}"
            raise NodeError(
                cause, "Raise that limit, in limits.conf or docker's --ulimit nofile, or start fewer ranks."
            )

    def _plan_cpus(self, mode: str) -> list[list[int]]:
        nodes = self.gpus.numa_nodes(self.devices)
        return binding.plan(mode, self.ranks, nodes, self.spec.bind_cores, os.sched_getaffinity(0))

    def _gather_facts(self) -> Facts:
        space = forensics.shm_space()
        private = os.stat(node_dir())
        return Facts(
            hostname=socket.gethostname(),
            # Containers share a boot id, and may share a name, so the identity of the folder in /tmp tells them apart.
            machine=digest(boot_id(), socket.gethostname(), private.st_dev, private.st_ino),
            ranks=self.ranks,
            gpus=len(self.gpus.visible),
            busy_gpus=[],
            script=self._check_script(),
            command=digest(self.spec.args),
            versions=self._check_versions(),
            shm=Shm(space[0], space[1], writable=os.access("/dev/shm", os.W_OK)) if space else None,
            disk=self._free_disk(),
            open_files=resource.getrlimit(resource.RLIMIT_NOFILE)[0],
            locked_memory=infiniband.locked_memory_limit(),
            infiniband=infiniband.is_present(),
            gpu_fault=self.gpus.fault,
            gpu_doubt=self.gpus.doubt,
            gpus_are_counted=self.gpus.is_counted,
            health=None if self.spec.each_host else self.health.look_at_the_ports(),
        )

    def _check_script(self) -> str:
        """Return a digest of the script, or "" where there is no file to compare.

        A missing script or program is added to `trouble`.
        """
        mode, target = self.spec.mode, self.spec.target
        if mode == "program" and not programs.which(target, self.env):
            fix = "Check the name and its execute permission. One in the working folder needs ./ in front."
            self.trouble.append(NodeError(f"no such program: {target}", fix))
        elif mode == "script" and target and not os.path.isdir(target):
            try:
                script = self.as_typed(target)
                return file_digest(script) if os.path.isfile(script) or not os.path.exists(script) else ""
            except OSError as error:
                cause = "no such script" if isinstance(error, FileNotFoundError) else "cannot read the script"
                fix = "Check the name, and that the file is on every host. --sync copies the current folder there."
                if self.spec.sync:
                    fix = "Check the name. --sync copies only the current folder, less .gitignore and .launchignore."
                if "." not in target and (self.spec.args or programs.which(target, self.env)):
                    fix = (
                        f"If {target} is a program, not a Python file, add --no-python. If it starts torchrun,"
                        f" deepspeed or accelerate itself, write instead: launch wrap -- {target} ..."
                    )
                self.trouble.append(NodeError(f"{cause}: {os.path.join(self.spec.cwd, target)}", fix))
        return ""

    def _check_versions(self) -> Versions:
        """Return the ranks' versions, and raise NodeError if their Python cannot run the job.

        The agent's own Python is known to work, so it is asked only if the controller wants the versions.
        """
        if not self.python or not (self.spec.read_versions or self.python != sys.executable):
            return Versions()
        versions, defect = read_versions(self.python, self.env)
        if defect is not None and self.spec.mode != "program":
            raise NodeError(f"{self.python} is not a working Python 3.8+ ({defect})", "Name another with --python.")
        wanted = self.spec.pickled_by
        if wanted and versions.python.split(".")[:2] != wanted.split("."):
            cause = f"it has Python {versions.python}, and a function from Python {wanted} cannot run there"
            raise NodeError(cause, f"Pass python= the path of a Python {wanted}, or launch a script.")
        return versions

    def _free_disk(self) -> Disk | None:
        """Measure the free space for the preprocessing's folder, or else the working folder, unless it is read-only."""
        prepare = self.spec.prepare
        path = existing = os.path.abspath(prepare.folder or "." if prepare else ".")
        while not os.path.exists(existing):
            existing = os.path.dirname(existing)
        space = os.statvfs(existing)
        if not space.f_blocks or space.f_flag & os.ST_RDONLY:
            return None
        return Disk(path, space.f_bavail * space.f_frsize)


def _check_patterns(spec: Spec) -> None:
    """Refuse a --progress or --fail-on pattern that this Python cannot compile, though the launcher's could."""
    for pattern in filter(None, (spec.progress, spec.fail_on)):
        try:
            re.compile(pattern)
        except re.error as error:
            raise NodeError(
                f"its Python cannot read the pattern {pattern}: {error}", "Write it more plainly."
            ) from None
