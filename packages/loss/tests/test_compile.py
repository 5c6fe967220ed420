import os
import subprocess
import sys
from pathlib import Path

import pytest


def test_kernels_compile_for_ampere_and_hopper():
    pytest.importorskip("triton")
    env = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    script = Path(__file__).with_name("compile_kernels.py")
    result = subprocess.run([sys.executable, script, "80", "90"], env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert {"sm_80 bf16", "sm_90 bf16"} <= set(result.stdout.splitlines())
