#!/usr/bin/env bash
# Builds .venv-newest: .venv, under the newest model libraries that pyproject.toml allows. Those are
# what `pip install .` gives a user, since it ignores constraints.txt. Needs .venv; safe to repeat.
set -euo pipefail
cd "$(dirname "$0")/../.."

libraries='accelerate|peft|tokenizers|torch|transformers'
venv=.venv-newest

site_packages() { "$1/bin/python" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }

.venv/bin/python -m venv --without-pip "$venv"
# All else comes from .venv, so llama.cpp is not compiled again. pip leaves that folder as it is.
echo "import site; site.addsitedir('$(site_packages .venv)')" > "$(site_packages "$venv")/base_venv.pth"

.venv/bin/python -c 'import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"], sep="\n")' |
    grep -E "^($libraries)[<>=]" > "$venv/requirements.txt"
"$venv/bin/python" -m pip install --quiet --no-compile --upgrade --requirement "$venv/requirements.txt"
"$venv/bin/python" -m pip freeze | grep -E "^($libraries)=="
