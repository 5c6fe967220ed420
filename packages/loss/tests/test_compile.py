from pathlib import Path

import pytest


@pytest.mark.slow
def test_kernels_compile_for_every_card(run_compiler, capability):
    printed = run_compiler(Path(__file__).with_name("compile_kernels.py"), capability)
    assert f"sm_{capability} bf16" in printed
