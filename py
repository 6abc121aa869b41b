#!/bin/sh
# Runs the Python interpreter of this checkout's .venv, and creates or updates .venv first if needed.
set -eu
root=$(cd "$(dirname "$0")" && pwd)
venv="$root/.venv"
clear=
expected_checksum=$(cat "$root/pyproject.toml" "$root/constraints.txt" | cksum)
if [ "$(cat "$venv/installed" 2>/dev/null)" != "$expected_checksum $root" ]; then
    echo "installing into $venv" >&2
    # Clear the environment only if another Python version created it, to keep packages that the
    # user added.
    [ -d "$venv/lib/python$(cat "$root/.python-version")" ] || clear=--clear
    "${PYTHON:-python3}" -m venv $clear "$venv"
    "$venv/bin/python" -m pip install -q -c "$root/constraints.txt" -e "$root[dev]" >&2
    "$venv/bin/python" -m pip install -q --no-deps --group "$root/pyproject.toml:unpinned" >&2
    echo "$expected_checksum $root" >"$venv/installed"
fi
exec "$venv/bin/python" "$@"
