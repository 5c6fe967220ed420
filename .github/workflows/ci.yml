name: CI

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  nox:
    name: nox -s ${{ matrix.session }}
    runs-on: ubuntu-latest
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        # Each change gets what .ci/run checks. The long sessions run once a week, and on request.
        session: >-
          ${{ fromJSON(contains(fromJSON('["push", "pull_request"]'), github.event_name)
          && '["tests", "lint"]' || '["slow", "lowest", "old_torch"]') }}
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: "3.11"
          enable-cache: false # torch's wheels download faster than a cache of them restores.
      - run: uv run nox -s ${{ matrix.session }}
