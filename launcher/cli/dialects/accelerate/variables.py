"""Builds the environment variables through which `accelerate launch` hands its settings to the script.

The script's `Accelerator` reads them, so their names and the spelling of their values follow
accelerate/utils/launch.py. translation.py gives them to every rank.
"""

from __future__ import annotations

import glob
import re
from collections.abc import Mapping

from ....node.checks.counting import nvidia_models
from ....node.system.procs import read_text
from ....node.system.programs import capture, which
from .flags import FLAGS
from .settings import Settings

_FSDP_IN_LOWER_CASE = (
    "reshard_after_forward", "offload_params", "forward_prefetch", "use_orig_params", "cpu_ram_efficient_loading",
    "sync_module_states", "activation_checkpointing", "activation_checkpointing_offload",
)  # fmt: skip
_DEEPSPEED_IN_LOWER_CASE = {
    "gradient_clipping": "GRADIENT_CLIPPING",
    "offload_optimizer_device": "DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE",
    "offload_param_device": "DEEPSPEED_OFFLOAD_PARAM_DEVICE",
    "zero3_init_flag": "DEEPSPEED_ZERO3_INIT",
    "zero3_save_16bit_model": "DEEPSPEED_ZERO3_SAVE_16BIT_MODEL",
}
_DEEPSPEED_AS_GIVEN = {
    "zero_stage": "DEEPSPEED_ZERO_STAGE",
    "gradient_accumulation_steps": "GRADIENT_ACCUMULATION_STEPS",
    "deepspeed_config_file": "DEEPSPEED_CONFIG_FILE",
    "deepspeed_moe_layer_cls_names": "DEEPSPEED_MOE_LAYER_CLS_NAMES",
}
Variables = dict[str, object]  # by name. One whose value is None is not set


def for_one_process(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that accelerate sets where it uses neither torchrun nor deepspeed."""
    on_cpu = bool(settings["cpu"] or settings["use_cpu"])
    found: Variables = {"ACCELERATE_USE_CPU": on_cpu, **_common(settings), **_compiler_and_threads(settings, environ)}
    if on_cpu:
        found.update(KMP_AFFINITY="granularity=fine,compact,1,0", KMP_BLOCKTIME=1)
    return _as_text(found)


def for_many(settings: Settings, environ: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that accelerate sets where it starts the ranks through torchrun or deepspeed."""
    found = {**_common(settings), **_parallelism(settings), **_rtx_40_workaround(environ)}
    if settings["use_deepspeed"]:
        return _as_text({**found, **_deepspeed(settings)})
    found.update(_compiler_and_threads(settings, environ))
    if settings["use_fsdp"]:
        found.update(_fsdp(settings))
    if settings["use_megatron_lm"]:
        found.update(_with_prefix(settings, "megatron_lm_"), ACCELERATE_USE_MEGATRON_LM="true")
    return _as_text(found)


def _as_text(found: Variables) -> dict[str, str]:
    return {name: str(value) for name, value in found.items() if value is not None}


def _lower(value: object) -> str | None:
    return None if value is None else str(value).lower()


def _with_prefix(settings: Settings, prefix: str) -> Variables:
    """Return the settings of the flags that have this prefix, by their names in upper case."""
    return {name.upper(): settings[name] for name in FLAGS if name.startswith(prefix)}


def _common(settings: Settings) -> Variables:
    found: Variables = {
        "ACCELERATE_MIXED_PRECISION": settings["mixed_precision"],
        "ACCELERATE_DEBUG_MODE": "true" if settings["debug"] else None,
        "ACCELERATE_CPU_AFFINITY": 1 if settings["enable_cpu_affinity"] else None,
    }
    if settings["mixed_precision"] == "fp8":
        fp8 = {name.upper(): value for name, value in settings.items() if name.startswith("fp8_")}
        overrides = fp8.pop("FP8_OVERRIDE_LINEAR_PRECISION") or ()
        fp8.update(zip((f"FP8_OVERRIDE_{name}" for name in ("FPROP", "DGRAD", "WGRAD")), overrides, strict=False))
        found.update({f"ACCELERATE_{name}": value for name, value in fp8.items()})
    return found


def _compiler_and_threads(settings: Settings, environ: Mapping[str, str]) -> Variables:
    found = {f"ACCELERATE_{name}": value for name, value in _with_prefix(settings, "dynamo_").items()}
    found["ACCELERATE_DYNAMO_BACKEND"] = str(settings["dynamo_backend"] or "no").upper()
    threads = settings["num_cpu_threads_per_process"] or environ.get("OMP_NUM_THREADS")
    if not threads and settings["use_cpu"]:
        # The hardware threads of one core share a list, so this counts physical cores.
        cores = set(map(read_text, glob.glob("/sys/devices/system/cpu/cpu[0-9]*/topology/thread_siblings_list")))
        threads = len(cores) // max((settings["num_processes"] or 1) // settings["num_machines"], 1)
    return {**found, "OMP_NUM_THREADS": threads or 1}


def _fsdp(settings: Settings) -> Variables:
    found = _with_prefix(settings, "fsdp_")
    found.update({f"FSDP_{name.upper()}": str(settings[f"fsdp_{name}"]).lower() for name in _FSDP_IN_LOWER_CASE})
    found.update({name: str(found[name]) for name in ("FSDP_VERSION", "FSDP_SHARDING_STRATEGY", "FSDP_MIN_NUM_PARAMS")})
    found["FSDP_TRANSFORMER_CLS_TO_WRAP"] = found.pop("FSDP_TRANSFORMER_LAYER_CLS_TO_WRAP")
    return {**found, "FSDP_IGNORED_MODULES": settings.get("fsdp_ignored_modules"), "ACCELERATE_USE_FSDP": "true"}


def _deepspeed(settings: Settings) -> Variables:
    return {
        "ACCELERATE_USE_DEEPSPEED": "true",
        "ACCELERATE_CONFIG_DS_FIELDS": ",".join(map(str, settings["deepspeed_fields"])).lower(),
        **{f"ACCELERATE_{name}": _lower(settings[key]) for key, name in _DEEPSPEED_IN_LOWER_CASE.items()},
        **{f"ACCELERATE_{name}": settings[key] for key, name in _DEEPSPEED_AS_GIVEN.items()},
    }


def _parallelism(settings: Settings) -> Variables:
    if not settings["use_parallelism_config"]:
        return {}
    found = {name: str(value) for name, value in _with_prefix(settings, "parallelism_config_").items()}
    only_if_used = {"CP": ("COMM_STRATEGY",), "SP": ("SEQ_LENGTH", "SEQ_LENGTH_IS_VARIABLE", "ATTN_IMPLEMENTATION")}
    for kind, names in only_if_used.items():
        for name in names if found[f"PARALLELISM_CONFIG_{kind}_SIZE"] in ("0", "1") else ():
            del found[f"PARALLELISM_CONFIG_{kind}_{name}"]
    return {**found, "ACCELERATE_USE_PARALLELISM_CONFIG": "true"}


def _rtx_40_workaround(environ: Mapping[str, str]) -> Variables:
    """Turn off NCCL's peer-to-peer and InfiniBand transports on a machine with RTX 40 cards and an old driver.

    Before 550.40.07, NVIDIA's driver claimed that those cards can reach each other's memory, and NCCL hung. accelerate
    makes this test in `check_cuda_p2p_ib_support`, in accelerate/utils/environment.py.
    """
    # nvidia-smi can take half a minute, so it is not asked where the PCI ids show that no card is of that generation.
    models, tool = nvidia_models(), which("nvidia-smi", dict(environ))
    if not tool or (models and not any(0x2680 <= model < 0x2900 for model in models)):
        return {}
    text = capture([tool, "--query-gpu=name,driver_version", "--format=csv,noheader"], dict(environ), timeout=30)[1]
    driver = re.search(r"RTX 40.*, (\d+(?:\.\d+)*)$", text, re.M)  # as in "NVIDIA GeForce RTX 4090, 535.104.05"
    if not driver or len(text.splitlines()) < 2 or tuple(map(int, driver[1].split("."))) >= (550, 40, 7):
        return {}
    return {name: 1 for name in ("NCCL_P2P_DISABLE", "NCCL_IB_DISABLE") if name not in environ}
