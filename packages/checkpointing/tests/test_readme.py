from pathlib import Path


def test_readme_example(exec_readme):
    output = exec_readme(Path(__file__).parents[1] / "README.md")
    losses = [float(line.removeprefix("loss ")) for line in output.splitlines()]
    assert len(losses) == 3
    assert losses[-1] < losses[0]
