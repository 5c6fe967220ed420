from pathlib import Path


def test_readme_example(run_readme):
    assert run_readme(Path(__file__).parents[1] / "README.md").splitlines() == [
        "accuracy_reward [1.0, 0.0]",
        "think_format_reward [1.0, 0.0]",
        "brevity [nan, -11.0]",
    ]
