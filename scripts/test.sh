#!/usr/bin/env bash
# Sets up .venv, then checks lint, format, import order between layers, types and tests. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh dev
export PATH="$PWD/.venv/bin:$PATH"
ruff check .
ruff format --check .
lint-imports --no-cache
pyright
pytest --quiet --numprocesses auto --maxprocesses 8 "$@"
