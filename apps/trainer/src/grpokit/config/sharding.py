"""Read how to shard the model, from `fsdp` and `fsdp_config` or from an accelerate config."""

import json
import os
from dataclasses import dataclass
from pathlib import Path

from grpokit.config.fields import Fields, Options

# accelerate's variables, and the names of the same options in `fsdp_config`.
_VARIABLES = {
    "FSDP_OFFLOAD_PARAMS": "cpu_offload",
    "FSDP_RESHARD_AFTER_FORWARD": "reshard_after_forward",
    "FSDP_ACTIVATION_CHECKPOINTING": "activation_checkpointing",
}
_RESHARDS = {"true": True, "full_shard": True, "1": True, "false": False, "shard_grad_op": False, "2": False}
_REFUSED = ("cpu_offload", "offload_params", "xla")
_READ = ("reshard_after_forward", "activation_checkpointing", *_REFUSED)


@dataclass(frozen=True)
class Sharding:
    reshard_after_forward: bool
    activation_checkpointing: bool
    unread: tuple[str, ...]  # keys of `fsdp_config` that have no effect


def sharding(args: Fields) -> Sharding | None:
    """None without FSDP."""
    is_asked = args.fsdp and str(args.fsdp).lower() != "false"
    if not is_asked and not accelerate_uses("FSDP"):
        return None
    given = _read_config(args.fsdp_config)
    launched = {name: os.environ[variable].lower() for variable, name in _VARIABLES.items() if variable in os.environ}
    options = launched | given
    words = _words(args.fsdp)
    if "offload" in words or any(options.get(name) == "true" for name in _REFUSED):
        raise ValueError("FSDP cannot offload to the CPU or run on XLA here. Drop that option, or use LoRA.")
    strategy = options.get("reshard_after_forward", words[0] if words else "true")
    for word in (strategy, *words):
        if word not in _RESHARDS:
            raise ValueError(f"FSDP has no strategy {word!r} here. Use fsdp=True, which shards over all ranks.")
    if given.get("version") == "2":
        del given["version"]
    return Sharding(
        reshard_after_forward=_RESHARDS[strategy],
        activation_checkpointing=options.get("activation_checkpointing") == "true",
        unread=tuple(name for name in given if name not in _READ),
    )


def accelerate_uses(feature: str) -> bool:
    """Whether `accelerate launch` was configured for this feature, such as FSDP or CPU."""
    return os.environ.get(f"ACCELERATE_USE_{feature}", "").lower() == "true"


def _words(fsdp: object) -> list[str]:
    """The words of `fsdp` that say more than on or off."""
    if isinstance(fsdp, str):
        fsdp = fsdp.split()
    if not isinstance(fsdp, list):
        return []
    words = [str(word).lower() for word in fsdp]
    return [word for word in words if word not in ("true", "false", "auto_wrap")]


def _read_config(config: Options) -> dict[str, str]:
    """`fsdp_config` with no prefix on its keys, and with its values as lower-case text."""
    if isinstance(config, str):
        try:
            text = config if config.startswith("{") else Path(config).read_text()
            config = dict(json.loads(text))
        except (OSError, TypeError, ValueError) as error:
            message = f"fsdp_config={config!r} cannot be read ({error}). Pass a mapping or a JSON file."
            raise ValueError(message) from error
    return {name.removeprefix("fsdp_"): str(value).lower() for name, value in (config or {}).items()}
