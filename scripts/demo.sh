#!/usr/bin/env bash
# Sets up .venv and fine-tunes. Arguments go to scripts/finetune.py; paths in them are from the repository's root.
set -euo pipefail
. "$(dirname "$0")/environment.sh" .
# Left to itself, accelerate gives the process one thread, and warns about each of the other settings.
accelerate launch --num_processes 1 --num_machines 1 --mixed_precision no --dynamo_backend no \
    --num_cpu_threads_per_process "$(getconf _NPROCESSORS_ONLN)" scripts/finetune.py "$@"
