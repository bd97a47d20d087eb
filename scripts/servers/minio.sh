#!/usr/bin/env bash
# Starts and stops a throwaway MinIO for the tests, on a spare loopback port.
#
#   minio.sh start DIR   prints NAME=value lines to export; exits with 3 if MinIO cannot be had
#   minio.sh stop DIR
#
# Uses the `minio` on PATH, or has micromamba install conda-forge's into ~/.cache/cairnflow.
set -euo pipefail

name=minio
# shellcheck source=scripts/servers/common.sh
source "$(dirname "$0")/common.sh"

find_minio() {
    command -v minio && return
    if [ ! -x "$cache/minio/bin/minio" ]; then
        command -v micromamba >/dev/null ||
            unavailable "MinIO is not installed. Put minio or micromamba on PATH."
        micromamba create --quiet --yes --prefix "$cache/minio" --override-channels \
            --channel conda-forge minio-server >&2 ||
            unavailable "micromamba could not install minio-server from conda-forge."
    fi
    echo "$cache/minio/bin/minio"
}

# The keys are new, so this cannot succeed on another server that holds the port.
make_bucket() {
    curl --silent --fail --noproxy '*' --max-time 10 --output /dev/null --request PUT \
        --aws-sigv4 aws:amz:us-east-1:s3 --user "$key:$secret" \
        --header 'x-amz-content-sha256: UNSIGNED-PAYLOAD' "$endpoint/cairnflow"
}

is_listening() {
    grep -q "API: $endpoint" "$home/log"
}

start() {
    local minio
    minio=$(find_minio)
    [[ $(curl --help all 2>&1) == *--aws-sigv4* ]] || unavailable "MinIO needs curl 7.75 or later."
    key=cairnflow
    secret=$(od -An -N16 -tx1 /dev/urandom | tr -d ' \n')
    export MINIO_ROOT_USER=$key MINIO_ROOT_PASSWORD=$secret
    export MINIO_UPDATE=off MINIO_CALLHOME_ENABLE=off MINIO_BROWSER=off

    # Binding is the only test of a port that cannot race with another process.
    for _ in 1 2 3 4 5; do
        endpoint=http://127.0.0.1:$((20000 + RANDOM % 12000))
        launch "$minio" server "$home/data" --address "${endpoint#http://}" --certs-dir "$home/certs"
        if await is_listening && await make_bucket; then
            echo "CAIRNFLOW_TEST_S3_URL=s3://cairnflow"
            echo "AWS_ENDPOINT_URL=$endpoint"
            echo "AWS_ACCESS_KEY_ID=$key"
            echo "AWS_SECRET_ACCESS_KEY=$secret"
            echo "AWS_REGION=us-east-1"
            return
        fi
        halt
    done
    failed
}

main "$@"
