#!/usr/bin/env bash
# Fails if tests change the features of a crate that the product uses: DataFusion would build twice.
set -euo pipefail
cd "$(dirname "$0")/.."

features() {
    cargo tree --locked --workspace --edges "$1" --prefix none --format '{p} {f}' | sed 's/ (\*)//' | sort -u
}

changed=$(comm -23 <(features normal,build) <(features normal,build,dev))
if [ -n "$changed" ]; then
    printf 'Tests change the features of these crates. Pin them in cli/Cargo.toml:\n%s\n' "$changed" >&2
    exit 1
fi
