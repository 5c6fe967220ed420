import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_every_kernel_compiles_for_hopper():
    pytest.importorskip("triton")
    from compile_packing_kernels import KERNELS

    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_packing_kernels.py")
    result = subprocess.run([sys.executable, script], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert set(result.stdout.split()) == {name for names in KERNELS.values() for name in names}
