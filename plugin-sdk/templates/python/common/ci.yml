name: CI
on: [push, pull_request]

jobs:
  plugin:
    runs-on: ubuntu-latest
    env:
      # A repository variable: the URL of trainer's wheel, or git+URL of its source.
      TRAINER: ${{ vars.TRAINER }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install componentize-py==0.25.1
      - run: python -m unittest
      - run: python -m pip install "${TRAINER:?set this variable under Settings, Secrets and variables}"
      - run: trainer plugin build
      - run: trainer plugin check --all plugins/{{name}}.wasm
