# The tools come from uv.lock, so a hook and `nox -s lint` cannot disagree.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: uv run --frozen --group lint ruff check --fix --force-exclude
        language: system
        types: [python]
        require_serial: true
      - id: ruff-format
        name: ruff format
        entry: uv run --frozen --group lint ruff format --force-exclude
        language: system
        types: [python]
        require_serial: true
      - id: import-layers
        name: imports point down
        entry: uv run --frozen --group lint lint-imports --no-cache
        language: system
        files: ^apps/trainer/src/
        pass_filenames: false
      - id: uv-lock
        name: uv.lock is up to date
        entry: uv lock --check
        language: system
        files: (pyproject\.toml|uv\.lock)$
        pass_filenames: false
