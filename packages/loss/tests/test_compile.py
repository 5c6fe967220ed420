from pathlib import Path

import pytest


@pytest.mark.slow
def test_kernels_compile_for_ampere_and_hopper(run_compiler):
    printed = run_compiler(Path(__file__).with_name("compile_kernels.py"), "80", "90")
    assert {"sm_80 bf16", "sm_90 bf16"} <= set(printed.splitlines())
