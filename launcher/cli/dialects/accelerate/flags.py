"""The table of `accelerate launch`'s flags, in `FLAGS`, and their defaults, in `DEFAULTS`.

Most flags only become environment variables of the ranks. Their types and defaults follow `launch_command_parser` in
accelerate/commands/launch.py, since those decide how a value is spelt in its variable.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ....config import parsers as v
from ....config.job import Option

DEFAULTS: dict[str, Any] = {}
FLAGS: dict[str, Option] = {}
_TPU_SWITCHES = "no_tpu_cluster tpu_use_sudo downcast_bf16"
_TPU_AND_SAGEMAKER_VALUES = "vm main_training_function aws_access_key_id aws_secret_access_key"
FOR_TPUS_OR_SAGEMAKER = frozenset(f"{_TPU_SWITCHES} {_TPU_AND_SAGEMAKER_VALUES}".split())  # these have no effect
_NO_EFFECT = "No effect: it is for TPUs or SageMaker."
_PASSED_ON = "Passed on to the ranks."


def _float(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError("a number") from None


def _bit(text: str) -> int:
    words = {
        "y": 1,
        "yes": 1,
        "t": 1,
        "true": 1,
        "on": 1,
        "1": 1,
        "n": 0,
        "no": 0,
        "f": 0,
        "false": 0,
        "off": 0,
        "0": 0,
    }
    return words[v.choice(*words)(text)]


def _three_bits(text: str) -> tuple[int, ...]:
    if text.count(",") != 2:
        raise ValueError("three values, as in false,false,true")
    return tuple(map(_bit, text.split(",")))


# The parser for each kind of value. The empty kind is a switch.
_PARSERS: dict[str, Callable[[Any], object]] = {
    "": bool, "TEXT": str, "N": v.integer(0), "NUMBER": _float, "BOOL": _bit, "BOOLS": _three_bits,
    "ANY": bool,  # as under accelerate, even "false" is true
}  # fmt: skip


def _add(help: str, kind: str, names: str, default: object = None, prefix: str = "", alias: str = "") -> None:
    """Add a flag to the tables for each of the space-separated `names`. `kind` is a key of `_PARSERS`."""
    for name in names.split():
        FLAGS[prefix + name] = Option("accelerate", kind, _PARSERS[kind], help, (alias,) if alias else ())
        DEFAULTS[prefix + name] = default


def _add_family(prefix: str, *rows: tuple[str, str, object]) -> None:
    """Add flags that share a prefix and are passed on to the ranks. Each row has a kind, names and a default."""
    for kind, names, default in rows:
        _add(_PASSED_ON, kind, names, default, prefix)


_add("Default: the one that accelerate config wrote.", "TEXT", "config_file")
_add("As launch's --quiet.", "", "quiet", alias="-q")
_add(
    "How the script is to train.",
    "",
    "cpu multi_gpu use_deepspeed use_fsdp use_megatron_lm use_parallelism_config",
    False,
)
_add("Ranks in the whole job.", "N", "num_processes")
_add("Nodes in the job.", "N", "num_machines")
_add("This node's number.", "N", "machine_rank")
_add("Node 0's address.", "TEXT", "main_process_ip")
_add("Node 0's port.", "N", "main_process_port")
_add("No effect: the nodes meet at the same address either way.", "", "same_network", False)
_add("Becomes CUDA_VISIBLE_DEVICES.", "TEXT", "gpu_ids")
_add("Becomes OMP_NUM_THREADS.", "N", "num_cpu_threads_per_process")
_add("SCRIPT is a module.", "", "module", alias="-m")
_add("SCRIPT is a program.", "", "no_python")
_add("As under launch torchrun.", "TEXT", "tee", "0", alias="-t")
_add("As under launch torchrun.", "TEXT", "log_dir monitor_interval")
_add("As under launch torchrun.", "TEXT", "role", "default")
_add("As under launch torchrun.", "TEXT", "rdzv_backend", "static")
_add("As under launch torchrun.", "TEXT", "rdzv_conf", "")
_add("As under launch torchrun.", "N", "max_restarts", 0)
_add(
    "As under launch deepspeed.",
    "TEXT",
    "hostfile exclusion_filter inclusion_filter multinode_launcher",
    None,
    "deepspeed_",
)
_add("The hosts, which launch reaches without MPI.", "TEXT", "mpirun_hostfile")
_add("Refused: launch starts no TPU job.", "", "tpu tpu_cluster", False)

_add(_NO_EFFECT, "", _TPU_SWITCHES, False)
_add(_NO_EFFECT, "TEXT", _TPU_AND_SAGEMAKER_VALUES)

_add(_PASSED_ON, "TEXT", "mixed_precision dynamo_backend")
_add(_PASSED_ON, "TEXT", "dynamo_mode", "default")
_add(_PASSED_ON, "", "debug dynamo_use_dynamic")
_add(_PASSED_ON, "", "enable_cpu_affinity dynamo_use_fullgraph dynamo_use_regional_compilation", False)

_add(_PASSED_ON, "N", "zero_stage gradient_accumulation_steps")
_add(_PASSED_ON, "NUMBER", "gradient_clipping")
_add(_PASSED_ON, "TEXT", "deepspeed_config_file deepspeed_moe_layer_cls_names zero3_init_flag zero3_save_16bit_model")
_add(_PASSED_ON, "TEXT", "optimizer_device param_device", prefix="offload_")
_add("No effect, as under accelerate.", "TEXT", "optimizer_nvme_path param_nvme_path", prefix="offload_")

_add_family(
    "fsdp_",
    ("TEXT", "version", "1"),
    ("N", "min_num_params", 100_000_000),
    ("TEXT", "sharding_strategy", "FULL_SHARD"),
    ("TEXT", "auto_wrap_policy transformer_layer_cls_to_wrap backward_prefetch state_dict_type", None),
    ("TEXT", "reshard_after_forward use_orig_params cpu_ram_efficient_loading sync_module_states", "true"),
    ("TEXT", "offload_params forward_prefetch activation_checkpointing activation_checkpointing_offload", "false"),
)

_add_family(
    "megatron_lm_",
    ("N", "tp_degree pp_degree", 1),
    ("NUMBER", "gradient_clipping", 1.0),
    ("ANY", "use_custom_fsdp no_load_optim eod_mask_loss overlap_cpu_optimizer_d2h_h2d no_save_optim", False),
    ("ANY", "optimizer_cpu_offload use_precision_aware_optimizer", False),
    ("N", "decoder_last_pipeline_num_layers num_micro_batches recompute_num_layers context_parallel_size", None),
    ("N", "expert_model_parallel_size expert_tensor_parallel_size", None),
    ("NUMBER", "attention_dropout hidden_dropout", None),
    ("TEXT", "sequence_parallelism recompute_activations use_distributed_optimizer recompute_granularity", None),
    ("TEXT", "recompute_method attention_backend attention_softmax_in_fp32 calculate_per_token_loss", None),
    ("TEXT", "use_rotary_position_embeddings", None),
)

_add_family(
    "fp8_",
    ("TEXT", "backend", None),
    ("", "use_autocast_during_eval", False),
    ("N", "margin", 0),
    ("N", "interval", 1),
    ("TEXT", "format", "HYBRID"),
    ("N", "amax_history_len", 1024),
    ("TEXT", "amax_compute_algo", "most_recent"),
    ("BOOL", "enable_fsdp_float8_all_gather pad_inner_dim", 1),
)
_add(_PASSED_ON, "BOOLS", "fp8_override_linear_precision", (False, False, False))

_add_family(
    "parallelism_config_",
    ("N", "dp_replicate_size dp_shard_size tp_size cp_size sp_size", 1),
    ("TEXT", "cp_backend", "torch"),
    ("TEXT", "cp_comm_strategy", "allgather"),
    ("TEXT", "sp_backend", "deepspeed"),
    ("TEXT", "sp_seq_length", None),
    ("ANY", "sp_seq_length_is_variable", True),
    ("TEXT", "sp_attn_implementation", "sdpa"),
)
