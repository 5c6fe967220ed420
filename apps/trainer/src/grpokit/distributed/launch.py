"""Check that the processes which were started are those that the user asked for."""

import logging
import os

from transformers.training_args import ParallelMode

from grpokit.config import GRPOConfig
from grpokit.config.sharding import accelerate_uses, sharding

logger = logging.getLogger("grpokit")

ON_ANY_RANK = {"on_any_rank": True}  # the `extra` of a warning that the first rank may not have too

_START = "Start it with `torchrun --nproc_per_node N` or `grpokit train --num_processes N`"
_UNSUPPORTED = ("DEEPSPEED", "MEGATRON_LM", "PARALLELISM_CONFIG")


def check_launch(args: GRPOConfig) -> None:
    _check_processes(args)
    if args.process_index:
        logger.addFilter(_is_own_warning)
    shards = sharding(args)
    if shards and shards.unread:
        unread = ", ".join(shards.unread)
        logger.warning("These keys of fsdp_config have no effect: %s. Each layer is an FSDP2 unit.", unread)
    if args.n_gpu > 1:
        logger.warning("%d GPUs are visible, and training uses the first. %s to use all.", args.n_gpu, _START)
        args.use_first_gpu()
    if _restarts_share_a_store():
        logger.warning(
            "A restart may fail: torchrun keeps one store over its restarts, so a new rank may dial a dead one. Set "
            "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1 for torchrun itself, and give it --standalone or --rdzv_backend c10d."
        )


def _check_processes(args: GRPOConfig) -> None:
    for kind in _UNSUPPORTED:
        if accelerate_uses(kind):
            raise ValueError(f"The accelerate config asks for {kind}, which is not supported. Use MULTI_GPU or FSDP.")
    if int(os.environ.get("WORLD_SIZE", args.world_size)) != args.world_size:
        raise ValueError(f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but this run has {args.world_size}. {_START}.")
    if args.parallel_mode == ParallelMode.DISTRIBUTED:
        return
    # `accelerate launch` sets the first of these in a lone process, and the second only if it was asked for more.
    if "ACCELERATE_USE_CPU" in os.environ and "MASTER_ADDR" in os.environ:
        raise ValueError(f"accelerate was asked for several processes, and started one. {_START}.")
    if sharding(args):
        raise ValueError(f"fsdp shards over the processes of a launcher, and there is none. {_START}, or drop fsdp.")


def _restarts_share_a_store() -> bool:
    """Go by what torchrun reports, because its static rendezvous ignores the variable that turns sharing off."""
    may_restart = int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0
    return may_restart and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _is_own_warning(record: logging.LogRecord) -> bool:
    return hasattr(record, "on_any_rank")
