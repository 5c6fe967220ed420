from pathlib import Path


def test_the_example_runs(exec_readme):
    output = exec_readme(Path(__file__).parents[1] / "README.md")
    assert output.splitlines() == ["10 tokens for rows ((0, 0), (0, 1), (0, 2))", "5 tokens for rows ((1, 0), (1, 1))"]
