#!/usr/bin/env bash
# Installs the Vercel AI SDK in .venv-ai-sdk, for the slow tests. Needs npm; safe to repeat.
set -euo pipefail
cd "$(dirname "$0")/../.."

packages=(ai@6.0.347 @ai-sdk/openai@3.0.141 zod@4.6.7)
folder=.venv-ai-sdk

if [ "$(cat "$folder/stamp" 2>/dev/null)" != "${packages[*]}" ]; then
    npm install --prefix "$folder" --no-save --no-package-lock --ignore-scripts \
        --no-audit --no-fund --no-update-notifier --loglevel error "${packages[@]}"
    echo "${packages[*]}" > "$folder/stamp"
fi
