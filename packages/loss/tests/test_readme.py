from pathlib import Path


def test_the_example_learns(exec_readme):
    before, after = map(float, exec_readme(Path(__file__).parents[1] / "README.md").split())
    assert before < 0.3
    assert after > 0.8
