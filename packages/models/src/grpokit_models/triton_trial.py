"""Whether Triton runs on a device, found out by launching one kernel."""

# Triton reads annotations as instructions to its compiler, so the kernel carries none.
# mypy: allow-untyped-defs

import os
import shutil
import tempfile
import warnings
from functools import cache
from importlib.util import find_spec

import torch

_COMPILER_FIX = "Install gcc and Python's headers (on Debian: apt install gcc python3-dev), or set CC to a compiler"


@cache
def reason_against_triton(device: torch.device, least: tuple[int, int] = (8, 0)) -> str | None:
    """Why no kernel can run on `device`, or None. What the user can mend is also said in a warning, once.

    Below the default `least` compute capability, Triton's matmuls use no tensor cores.
    """
    if device.type != "cuda":
        return f"the kernels need a CUDA GPU, and the device is {device}"
    if find_spec("triton") is None:
        return "Triton is not installed"
    if (capability := torch.cuda.get_device_capability(device)) < least:
        return "the kernels need compute capability {}.{}, and this GPU has {}.{}".format(*least, *capability)
    return _trial(device)


@cache
def _trial(device: torch.device) -> str | None:
    try:
        if (fault := _missing_tool()) is None:
            _launch(device)
    except Exception as error:  # Triton passes on whatever the compiler, the loader or the driver raises.
        fault = f"Triton cannot build and launch a kernel ({type(error).__name__}: {error!s:.200}). {_COMPILER_FIX}"
    if fault:
        _warn_once(fault)
    return fault


@cache
def _warn_once(fault: str) -> None:
    """Every device finds the same fault, and `cuda` and `cuda:0` count as two."""
    warnings.warn(f"grpokit runs on plain torch, which is slower: {fault}.", stacklevel=1)


def _missing_tool() -> str | None:
    """A cache that already holds the trial's kernel would hide these until another kernel is built."""
    from triton import knobs

    if not (knobs.build.impl or os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        return f"Triton finds no C compiler. {_COMPILER_FIX}"
    try:
        os.makedirs(knobs.cache.dir, exist_ok=True)
        os.rmdir(tempfile.mkdtemp(dir=knobs.cache.dir))
    except OSError as error:
        return f"Triton cannot write to its cache ({error}). Set TRITON_CACHE_DIR to a writable folder"
    return None


def _launch(device: torch.device) -> None:
    import triton

    with torch.cuda.device(device):
        triton.jit(_do_nothing)[(1,)](0, enable_fp_fusion=True)


def _do_nothing(unused):
    pass
