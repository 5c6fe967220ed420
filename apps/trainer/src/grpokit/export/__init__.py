"""Write a trained policy as one plain model folder, and measure how much of the training that folder holds."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors import SafetensorError
from transformers import BitsAndBytesConfig

from grpokit.checkpoint.folders import SaveError
from grpokit.checkpoint.placing import placed_in
from grpokit.export.comparison import Comparison, compare
from grpokit.export.files import write_model
from grpokit.export.source import Source, load_source


@dataclass(frozen=True)
class Exported:
    source: Source
    dtype: torch.dtype
    comparison: Comparison


def export(
    run: Path,
    folder: Path,
    dtype: torch.dtype | None = None,
    quantization: BitsAndBytesConfig | None = None,
    trust_remote_code: bool = False,
) -> Exported:
    """Without a `dtype`, nothing is rounded. `quantization` is for an adapter that does not record its own."""
    _check_free(folder)
    source = load_source(run, quantization, trust_remote_code)
    dtype = dtype or source.exact_dtype
    with _filling(folder) as staging, torch.no_grad():
        write_model(source, staging, dtype)
        comparison = compare(source, staging, dtype)
    return Exported(source, dtype, comparison)


def _check_free(folder: Path) -> None:
    if folder.is_dir():
        if found := min(folder.iterdir(), default=None):
            raise ValueError(f"{folder} already holds {found.name}. Name a new or empty folder.")
    elif folder.exists() or folder.is_symlink():
        raise ValueError(f"{folder} exists, and is not a folder. Name a new or empty folder.")


@contextmanager
def _filling(folder: Path) -> Iterator[Path]:
    _check_free(folder)  # Loading may have taken minutes.
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        with placed_in(folder, replace=False) as staging:
            yield staging
    except (OSError, SafetensorError) as error:
        raise SaveError(f"{folder} could not be written: {error}. Make room, or name another folder.") from error
    finally:
        for path in new:
            with suppress(OSError):  # Only an empty folder goes.
                path.rmdir()
