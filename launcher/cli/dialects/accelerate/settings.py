"""Merges the flags of `launch accelerate` with accelerate's config file and its defaults. The earlier ones win.

The result is one flat dictionary, from which translation.py and variables.py work. The rules follow
`_validate_launch_command` in accelerate/commands/launch.py.
"""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Any

from ....config import parsers as v
from ....config.job import FlagValues, flag, parse_option
from ....errors import LaunchError
from ....text.files import read_lines
from ....text.words import suggest
from .flags import DEFAULTS, FLAGS

Settings = dict[str, Any]  # by the names of accelerate's flags
# Each flag that picks a way to train, with the config file's `distributed_type` that means the same.
_DISTRIBUTED_TYPES = {
    "multi_gpu": "MULTI_GPU",
    "use_deepspeed": "DEEPSPEED",
    "use_fsdp": "FSDP",
    "use_megatron_lm": "MEGATRON_LM",
}
_OTHER_DEVICES = tuple(f"MULTI_{name}" for name in ("NPU", "MLU", "SDAA", "MUSA", "XPU", "HPU", "NEURON"))
# The config file's sections, each with the prefix that turns its keys into the names of flags.
_SECTION_PREFIXES = {
    "fsdp_config": "fsdp_", "fp8_config": "fp8_", "dynamo_config": "dynamo_", "deepspeed_config": "",
    "megatron_lm_config": "", "parallelism_config": "", "mpirun_config": "",
}  # fmt: skip
_NUMBER_KEYS = ("num_processes", "num_machines", "machine_rank", "main_process_port")
_COPIED_KEYS = (*_NUMBER_KEYS, "gpu_ids", "main_process_ip", "use_cpu", "debug", "mixed_precision")
_OVERRULED_KEYS = ("rdzv_backend", "enable_cpu_affinity")  # accelerate lets their flags' defaults win over the file
_OTHER_KEYS = (
    "compute_environment", "distributed_type", "same_network", "main_training_function", "downcast_bf16", "fp16",
    "dynamo_backend", "command_file", "commands", "tpu_name", "tpu_zone", "tpu_use_cluster", "tpu_use_sudo", "tpu_vm",
    "tpu_env",
)  # fmt: skip


def merge_settings(typed: FlagValues, environ: Mapping[str, str], notes: list[str]) -> Settings:
    """Return the merged settings, and add to `notes` what the user should be warned of.

    Without --config_file, the file that `accelerate config` wrote is read, if there is one. `config_file` in the result
    is the file that was read, if any.
    """
    given = {name: parse_option(name, FLAGS[name].parse, value) for name, value in typed.items()}
    settings: Settings = {**DEFAULTS, "use_cpu": bool(given.get("cpu")), "deepspeed_fields": [], **given}
    if len(chosen := [flag(name) for name in ("cpu", "multi_gpu", "use_deepspeed", "use_fsdp") if given.get(name)]) > 1:
        raise LaunchError(f"{chosen[0]} and {chosen[1]} exclude each other. Drop one of them.")
    if settings["tpu"] or settings["tpu_cluster"]:
        raise LaunchError("launch starts no TPU job. Use accelerate itself.")
    home = environ.get("HF_HOME", os.path.join(environ.get("XDG_CACHE_HOME", "~/.cache"), "huggingface"))
    default = os.path.join(os.path.expanduser(home), "accelerate", "default_config.yaml")
    if not settings["config_file"] and os.path.isfile(default) and not settings["cpu"]:
        settings["config_file"] = default
    if path := settings["config_file"]:
        text = "\n".join(read_lines(path, "config file"))
        try:
            _merge_config(_parse_config(text, is_json=path.endswith(".json")), settings, given, notes)
        except LaunchError as error:
            raise LaunchError(f"{path}: {error}") from None
    precision = settings["mixed_precision"] or "no"  # YAML reads a bare no as false
    settings["mixed_precision"] = parse_option("mixed_precision", v.choice("no", "fp16", "bf16", "fp8"), precision)
    return settings


def _parse_config(text: str, is_json: bool) -> Settings:
    """Parse a config file, and refuse one with unknown keys or for a kind of job that launch cannot start."""
    import yaml

    try:
        config = json.loads(text) if is_json else yaml.safe_load(text)
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise LaunchError(f"it cannot be read: {' '.join(str(error).split())[:300]}. Correct it.") from None
    if not isinstance(config, dict) or "distributed_type" not in config:
        raise LaunchError("expected a file as accelerate config writes it, with a distributed_type.")
    if config.get("compute_environment", "LOCAL_MACHINE") != "LOCAL_MACHINE" or config["distributed_type"] == "XLA":
        raise LaunchError("launch starts no job on SageMaker or on TPUs. Use accelerate itself.")
    known = (*_SECTION_PREFIXES, *_COPIED_KEYS, *_OVERRULED_KEYS, *_OTHER_KEYS)
    for key, value in config.items():
        if key not in known:
            raise LaunchError(f"accelerate knows no key {key}.{suggest(str(key), known) or ' Remove it.'}")
        if key in _SECTION_PREFIXES and not isinstance(value or {}, dict):
            raise LaunchError(f"expected keys and values under {key}.")
    return config


def _merge_config(config: Settings, settings: Settings, given: Settings, notes: list[str]) -> None:
    """Copy the config file's values into `settings`, except those that were `given` as flags."""
    kinds = ("NO", "MULTI_CPU", *_DISTRIBUTED_TYPES.values(), *_OTHER_DEVICES)
    if (kind := "NO" if config["distributed_type"] is False else config["distributed_type"]) not in kinds:
        raise LaunchError(f"distributed_type is {kind!r}: expected one of {', '.join(kinds[:6])}.")
    if not given.keys() & _DISTRIBUTED_TYPES.keys():
        settings.update({name: kind == theirs for name, theirs in _DISTRIBUTED_TYPES.items()})
        settings["multi_gpu"] |= kind in _OTHER_DEVICES
        settings["use_parallelism_config"] = bool(config.get("parallelism_config"))
    # Older releases of accelerate wrote these two at the top level (accelerate/commands/config/config_args.py).
    config.setdefault("mixed_precision", "fp16" if config.get("fp16") else None)
    if "dynamo_backend" in config:
        config["dynamo_config"] = {"dynamo_backend": config["dynamo_backend"]}
    found: Settings = {"num_machines": 1, "machine_rank": 0, **({"num_processes": 1} if kind == "NO" else {})}
    found.update({name: config[name] for name in _COPIED_KEYS if config.get(name) not in (None, -1)})
    for name in found.keys() & set(_NUMBER_KEYS) - given.keys():
        found[name] = parse_option(name, FLAGS[name].parse, found[name])
    for section, prefix in _SECTION_PREFIXES.items():
        found.update(
            {prefix + str(key).removeprefix(prefix): value for key, value in (config.get(section) or {}).items()}
        )
    for name in found:
        if name not in (*FLAGS, *_COPIED_KEYS, "fsdp_ignored_modules") and not name.startswith("fp8_"):
            notes.append(f"{name} in the config file has no effect, as under accelerate.{suggest(name, FLAGS)}")
    settings.update({name: value for name, value in found.items() if name not in given})
    from_the_file = ["mixed_precision"] if "mixed_precision" in found.keys() - given.keys() else []
    # The names of the DeepSpeed settings that the file gave. They become ACCELERATE_CONFIG_DS_FIELDS.
    settings["deepspeed_fields"] = [*(config.get("deepspeed_config") or {}), *from_the_file]
    if settings["num_processes"] is None:
        raise LaunchError("it has no num_processes. Give --num_processes.")
    if kind in _OTHER_DEVICES and settings["gpu_ids"] not in (None, "all"):
        raise LaunchError("launch can pick only GPUs by gpu_ids. Export your devices' own variable instead.")
    for name in _OVERRULED_KEYS:
        if config.get(name, DEFAULTS[name]) not in (None, settings[name]) and name not in given:
            notes.append(f"{name} in the config file has no effect, as under accelerate. Give --{name}")
