from pathlib import Path


def test_readme_example(run_readme, tmp_path):
    output = run_readme(Path(__file__).parents[1] / "README.md")
    assert "\nAgent.step " in output
    assert "\n  Agent.think " in output
    assert "\n  judge " in output
    assert (tmp_path / "trace.json").exists()
