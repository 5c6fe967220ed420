from pathlib import Path

import pytest


@pytest.mark.slow
def test_every_kernel_compiles_within_shared_memory(run_compiler, capability):
    from compile_packing_kernels import KERNELS

    printed = run_compiler(Path(__file__).with_name("compile_packing_kernels.py"), capability)
    assert set(printed.split()) == {name for names in KERNELS.values() for name in names}
