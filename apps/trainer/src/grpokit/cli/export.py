"""`grpokit export`: write a run as one plain model folder, and say how much of the training it holds."""

import argparse
import signal
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import torch
from transformers import BitsAndBytesConfig

from grpokit import export as exporting
from grpokit.checkpoint.folders import SaveError
from grpokit.cli.printing import say
from grpokit.errors import UsageError, as_usage_errors
from grpokit.export.comparison import Survival

_FAITHFUL = 0.1  # the error, as a share of the training's shift, beyond which the user is told what to do
_DROWNED = 2.0  # and beyond which the share that is kept would only measure noise


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. The form is: grpokit export RUN DIR [--dtype DTYPE]")


def export(argv: Sequence[str]) -> None:
    flags = _parser().parse_args(argv)
    folder = Path(flags.folder).expanduser()
    dtype = None if flags.dtype == "auto" else getattr(torch, flags.dtype)
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that a partial export is removed
    try:
        with as_usage_errors():
            run, quantization = Path(flags.run).expanduser(), _quantization(flags)
            exported = exporting.export(run, folder, dtype, quantization, flags.trust_remote_code)
    except UsageError as error:
        raise error.__cause__ if isinstance(error.__cause__, SaveError) else error from None
    finally:
        signal.signal(signal.SIGTERM, before)
    _describe(exported, folder)
    _compare(exported)


def _parser() -> argparse.ArgumentParser:
    purpose = "Write one folder that transformers or a server loads, with any adapter merged."
    parser = _Parser(prog="grpokit export", description=purpose, allow_abbrev=False)
    parser.add_argument("run", metavar="RUN", help="A run's output_dir, a checkpoint or an adapter's folder.")
    parser.add_argument("folder", metavar="DIR", help="A new or empty folder.")
    parser.add_argument(
        "--dtype",
        choices=["auto", "bfloat16", "float16", "float32"],
        default="auto",
        help="Of the weights. Default: auto, which rounds nothing: float32 for an adapter, and a whole model's own.",
    )
    parser.add_argument("--trust_remote_code", action="store_true", help="Run the model's own code.")
    other = parser.add_argument_group("for a QLoRA adapter of another trainer, which does not record its quantization")
    other.add_argument("--load_in_4bit", action="store_true", help="Merge into the base as it is in 4 bits.")
    other.add_argument("--bnb_4bit_quant_type", choices=["fp4", "nf4"], help="Default: nf4.")
    other.add_argument("--use_bnb_nested_quant", action="store_true", help="Its scales were quantized too.")
    return parser


def _quantization(flags: argparse.Namespace) -> BitsAndBytesConfig | None:
    if not flags.load_in_4bit:
        if flags.bnb_4bit_quant_type or flags.use_bnb_nested_quant:
            raise UsageError("--bnb_4bit_quant_type and --use_bnb_nested_quant need --load_in_4bit. Add it.")
        return None
    return BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type=flags.bnb_4bit_quant_type or "nf4",
        bnb_4bit_use_double_quant=flags.use_bnb_nested_quant,
    )


def _describe(exported: exporting.Exported, folder: Path) -> None:
    source = exported.source
    size = sum(path.stat().st_size for path in folder.glob("*.safetensors"))
    say(f"Exported {source.folder} to {folder}: {size / 1e9:.2f} GB in {_name(exported.dtype)}.")
    if source.loaded.identity.quantized:
        say(f"The adapter is merged into the dequantized weights of {source.loaded.origin.name}, as it was trained.")
    elif source.is_adapter:
        say(f"The adapter is merged into {source.loaded.origin.name}.")
        if source.start is None:
            say("It does not record how its base was loaded. If that was in 4 bits, export it with --load_in_4bit.")


def _compare(exported: exporting.Exported) -> None:
    found = exported.comparison
    text = "the run's own samples" if found.own_text else "general text"
    say(f"\nLog-probs on {found.tokens:,} tokens of {text}, as root mean squares:")
    if found.shift is None:
        say("Without the model that the run began with, the share of the training is unknown.")
    else:
        say(f"Training shifted them by {found.shift:.2g} from {found.baseline}.")
    say(f"\n{'Weights':<24}{'Shift kept':>12}{'Error':>12}")
    for row in found.rows:
        label = f"{_name(row.dtype)}, {'as written' if row.dtype == exported.dtype else 'once cast'}"
        say(f"{label:<24}{_share(row, found.shift):>12}{row.error:>12.2g}")

    if lossy := [_name(row.dtype) for row in found.rows if found.shift and row.error > _FAITHFUL * found.shift]:
        say(f"\nIn {' and in '.join(lossy)}, the error is over {_FAITHFUL:.0%} of what training changed.")
        exact = _name(exported.source.exact_dtype)
        if exported.dtype != exported.source.exact_dtype:
            say(f"Export without --dtype, and serve in {exact}, to keep all of it.")
        elif exact not in lossy:
            say(f"Servers may cast to half precision. Serve in {exact} (vLLM: --dtype {exact}) to keep all of it.")
        if exported.source.is_adapter:
            say("Serving the adapter unmerged, on the base that it was trained on, also avoids this rounding.")


def _share(row: Survival, shift: float | None) -> str:
    if row.kept is None or shift is None:
        return "-"
    return "drowned" if row.error > _DROWNED * shift else f"{row.kept:.1%}"


def _name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
