#!/usr/bin/env bash
# Sets up .venv, then runs `python -m sft.train` with these arguments. Paths are relative to where you stand.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/python" -m sft.train "$@"
