from pathlib import Path


def test_the_example_learns(exec_readme, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first, last = map(float, exec_readme(Path(__file__).parents[1] / "README.md").splitlines()[-1].split())
    assert first < 0.6
    assert last > 0.9
