from pathlib import Path


def test_the_example_learns(run_readme):
    first, last = map(float, run_readme(Path(__file__).parents[1] / "README.md").splitlines()[-1].split())
    assert first < 0.6
    assert last > 0.9
