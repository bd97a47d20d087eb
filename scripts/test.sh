#!/usr/bin/env bash
# Runs every test, with throwaway Postgres, MinIO and HDFS servers on loopback.
# Arguments go to `cargo test`. A server that cannot be had skips its tests, and under CI=true fails.
set -euo pipefail
cd "$(dirname "$0")/.."

cargo_test() {
    cargo test --locked --workspace --all-features "$@"
}

# Built first, so that the servers do not idle through a long compilation.
cargo_test --no-run

scratch=$(mktemp -d)
started=()
stop_servers() {
    for server in ${started[@]+"${started[@]}"}; do
        "scripts/servers/$server.sh" stop "$scratch/$server" || true
    done
    rm -rf "$scratch"
}
trap stop_servers EXIT

# Tests talk only to the servers started here, whatever the caller's shell points at.
for name in $(compgen -e | grep -E '^(AWS_|PG[A-Z]|OPENLINEAGE_|HADOOP_|CAIRNFLOW_STORE$)' || true); do
    unset "$name"
done

skipped=()
for server in postgres minio hdfs; do
    started+=("$server")
    status=0
    settings=$("scripts/servers/$server.sh" start "$scratch/$server") || status=$?
    if [ "$status" = 0 ]; then
        while IFS= read -r setting; do export "${setting?}"; done <<<"$settings"
    elif [ "$status" = 3 ] && [ "${CI:-}" != true ]; then
        skipped+=("$server")
    else
        echo "The $server server did not start." >&2
        exit 1
    fi
done

cargo_test --no-fail-fast "$@"

for server in ${skipped[@]+"${skipped[@]}"}; do
    echo "SKIPPED: the tests that need $server, which could not be had."
done
if [ -z "${CAIRNFLOW_TEST_DATA:-}" ]; then
    echo "SKIPPED: the tests on public data, since CAIRNFLOW_TEST_DATA is unset."
fi
