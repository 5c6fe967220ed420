from pathlib import Path


def test_the_example_runs(exec_readme):
    lines = exec_readme(Path(__file__).parents[1] / "README.md").splitlines()
    assert [("window=4" in line, "window=None" in line) for line in lines[:2]] == [(True, False), (False, True)]
    assert lines[2] == "None"
    assert lines[3].startswith("the logits differ by")
