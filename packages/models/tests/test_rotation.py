from pathlib import Path

import pytest


@pytest.mark.slow
def test_it_compiles_in_both_directions_for_every_card(run_compiler, capability):
    printed = run_compiler(Path(__file__).with_name("compile_rotation.py"), capability)
    assert printed.split() == ["64", "64", "72", "72", "80", "80"]
