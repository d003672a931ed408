repos:
  - repo: local
    hooks:
      - id: lint
        name: ruff, mypy and import-linter
        entry: make --silent lint
        language: system
        types_or: [python, toml]
        pass_filenames: false
