#!/usr/bin/env bash
# Sets up .venv and runs the tests. Arguments go to pytest: -m "" adds those that download, compile or install.
set -euo pipefail
. "$(dirname "$0")/environment.sh" ".[dev]"
OMP_NUM_THREADS=1 python -m pytest --numprocesses auto --maxprocesses 8 --dist worksteal "$@"
