#!/usr/bin/env bash
# Installs OpenAI's Codex CLI in .venv-codex, for the slow tests. Needs npm; safe to repeat.
set -euo pipefail
cd "$(dirname "$0")/../.."

version=0.177.3
folder=.venv-codex

if [ "$(cat "$folder/stamp" 2>/dev/null)" = "$version" ]; then
    exit 0
fi
if ! command -v npm >/dev/null; then
    echo "The slow tests run the Codex CLI, which comes from npm. Install Node.js and npm." >&2
    exit 1
fi

npm install --prefix "$folder" --no-save --no-package-lock --ignore-scripts \
    --no-audit --no-fund --no-update-notifier --loglevel error "@openai/codex@$version"
echo "$version" > "$folder/stamp"
