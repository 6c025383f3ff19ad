# Sourced by the other scripts: enters .venv, creating it and installing the project ($1) there if need be.
cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -d .venv ] || "${PYTHON:-python3}" -m venv .venv
. .venv/bin/activate
expected_stamp="$1 $(cat pyproject.toml scripts/constraints.txt | cksum)"
if ! grep -qsxF "$expected_stamp" .venv/installed; then
    echo "Installing into .venv; this takes a few minutes, once."
    python -m pip install --quiet --constraint scripts/constraints.txt --editable "$1"
    echo "$expected_stamp" >>.venv/installed
fi
