# The quick linters of `./run lint`. Turn them on with `pre-commit install`.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: ruff check --fix --force-exclude
        language: python
        additional_dependencies: &ruff [ruff==0.17.8]
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --force-exclude
        language: python
        additional_dependencies: *ruff
        types_or: [python, markdown]
      - id: clang-format
        name: clang-format
        entry: clang-format -i
        language: python
        additional_dependencies: [clang-format==14.0.6]
        files: \.(c|cpp|cu|cuh|h|hpp)$
      - id: shellcheck
        name: shellcheck
        entry: ./run lint shell
        language: system
        types: [shell]
        pass_filenames: false
