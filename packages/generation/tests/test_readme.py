from pathlib import Path


def test_the_example_runs(exec_readme):
    lines = exec_readme(Path(__file__).parents[1] / "README.md").splitlines()
    assert lines[0] == "engine"
    assert len(lines) == 1 + 2 * 4
