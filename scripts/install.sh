#!/bin/sh
# Finds a Python that is new enough, and runs install.py with it. PYTHON names one to use.
set -eu
cd "$(dirname "$0")/.."

for python in .venv/bin/python ${PYTHON:-python3 python3.13 python3.12 python3.11}; do
  if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null; then
    exec "$python" scripts/install.py "$@"
  fi
done

python=${PYTHON:-python3}
found=$("$python" --version 2>&1) || found="not installed"
cat >&2 <<END
error: Shardline needs Python 3.11 or later, and $python is $found.
  Debian, Ubuntu: apt install python3.11 python3.11-venv python3.11-dev
                  (python3 python3-venv python3-dev from Debian 12 and Ubuntu 24.04 on)
  Fedora, RHEL:   dnf install python3.11 python3.11-devel
Or name one that you have: make serve PYTHON=/path/to/python3.12
END
exit 1
