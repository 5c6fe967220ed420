"""Check that the processes which were started are those that the user asked for, and read how to shard."""

from __future__ import annotations

import json
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers.training_args import ParallelMode

if TYPE_CHECKING:
    from grpokit.config import GRPOConfig

logger = logging.getLogger("grpokit")

ON_ANY_RANK = {"on_any_rank": True}  # the `extra` of a warning that the first rank may not have too

_START = "Start it with `torchrun --nproc_per_node N` or `grpokit train --num_processes N`"
_OTHER_KINDS = ("DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG")
# accelerate's variables, and the names of the same options in `fsdp_config`.
_VARIABLES = {
    "FSDP_OFFLOAD_PARAMS": "cpu_offload",
    "FSDP_RESHARD_AFTER_FORWARD": "reshard_after_forward",
    "FSDP_ACTIVATION_CHECKPOINTING": "activation_checkpointing",
}
_RESHARDS = {"true": True, "full_shard": True, "1": True, "false": False, "shard_grad_op": False, "2": False}
_READ = ("reshard_after_forward", "activation_checkpointing", "cpu_offload", "offload_params", "xla")


@dataclass(frozen=True)
class Sharding:
    reshard_after_forward: bool
    activation_checkpointing: bool
    unread: tuple[str, ...]


def sharding(args: GRPOConfig) -> Sharding | None:
    """What `fsdp` and `fsdp_config`, or an accelerate config, ask for. None without FSDP."""
    if (not args.fsdp or str(args.fsdp).lower() == "false") and not _is_on("ACCELERATE_USE_FSDP"):
        return None
    given = {name.removeprefix("fsdp_"): value for name, value in _mapping(args.fsdp_config).items()}
    options = {name: os.environ[variable] for variable, name in _VARIABLES.items() if variable in os.environ} | given
    options = {name: str(value).lower() for name, value in options.items()}
    words = args.fsdp.split() if isinstance(args.fsdp, str) else args.fsdp if isinstance(args.fsdp, list) else []
    words = [str(word).lower() for word in words if str(word).lower() not in ("true", "false", "auto_wrap")]
    if "offload" in words or any(options.get(name) == "true" for name in ("cpu_offload", "offload_params", "xla")):
        raise ValueError("FSDP cannot offload to the CPU or run on XLA here. Drop that option, or use LoRA.")
    strategy = options.get("reshard_after_forward", words[0] if words else "true")
    if unknown := [word for word in (strategy, *words) if word not in _RESHARDS]:
        raise ValueError(f"FSDP has no strategy {unknown[0]!r} here. Use fsdp=True, which shards over all ranks.")
    unread = tuple(name for name in given if name not in _READ and (name, options[name]) != ("version", "2"))
    return Sharding(_RESHARDS[strategy], options.get("activation_checkpointing") == "true", unread)


def check_launch(args: GRPOConfig) -> None:
    launched = args.parallel_mode == ParallelMode.DISTRIBUTED
    for kind in filter(lambda kind: _is_on(f"ACCELERATE_USE_{kind}"), _OTHER_KINDS):
        raise ValueError(f"The accelerate config asks for {kind}, which is not supported. Use MULTI_GPU or FSDP.")
    if int(os.environ.get("WORLD_SIZE", args.world_size)) != args.world_size:
        raise ValueError(f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but this run has {args.world_size}. {_START}.")
    # `accelerate launch` sets the first of these in a lone process, and the second only if it was asked for more.
    if not launched and {"ACCELERATE_USE_CPU", "MASTER_ADDR"} <= os.environ.keys():
        raise ValueError(f"accelerate was asked for several processes, and started one. {_START}.")
    if (asked := sharding(args)) and not launched:
        raise ValueError(f"fsdp shards over the processes of a launcher, and there is none. {_START}, or drop fsdp.")
    if args.process_index:
        logger.addFilter(_is_own_warning)
    if asked and asked.unread:
        logger.warning(
            "These keys of fsdp_config have no effect: %s. Each layer is an FSDP2 unit.", ", ".join(asked.unread)
        )
    if args.n_gpu > 1:
        logger.warning("%d GPUs are visible, and training uses the first. %s to use all.", args.n_gpu, _START)
        args._n_gpu = 1  # Otherwise the Trainer wraps the model in DataParallel and multiplies the batch size.


def _is_own_warning(record: logging.LogRecord) -> bool:
    return hasattr(record, "on_any_rank")


def _is_on(variable: str) -> bool:
    return os.environ.get(variable, "").lower() == "true"


def _mapping(config: dict[str, Any] | str | None) -> dict[str, Any]:
    if not isinstance(config, str):
        return config or {}
    try:
        return dict(json.loads(config if config.startswith("{") else Path(config).read_text()))
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"fsdp_config={config!r} cannot be read ({error}). Pass a mapping or a JSON file.") from error
