#!/usr/bin/env bash
# Starts and stops a throwaway Postgres for the tests, on a spare loopback port.
#
#   postgres.sh start DIR   prints NAME=value lines to export; exits with 3 if no server is installed
#   postgres.sh stop DIR
#
# Set PG_BINDIR to choose among installed versions.
set -euo pipefail

usage() {
    echo "usage: $0 start|stop DIR" >&2
    exit 2
}

find_bindir() {
    local candidate
    while read -r candidate; do
        if [ -x "$candidate/initdb" ] && [ -x "$candidate/postgres" ]; then
            echo "$candidate"
            return
        fi
    done < <(
        echo "${PG_BINDIR:-}"
        dirname "$(command -v initdb || echo /)"
        pg_config --bindir 2>/dev/null || true
        printf '%s\n' /usr/lib/postgresql/*/bin /usr/pgsql-*/bin | sort -rV
    )
    echo "No Postgres server is installed: initdb was not found. Install it, or set PG_BINDIR." >&2
    return 3
}

# Postgres refuses to run as root.
as_owner() {
    if [ "$(id -u)" = 0 ]; then
        (cd / && runuser -u "$(id -un postgres 2>/dev/null || echo nobody)" -- "$@")
    else
        "$@"
    fi
}

# A private authority, a server certificate for `localhost` alone, and one for the role `certified`.
make_certificates() (
    cd "$home"
    local key=(-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes)
    openssl req -x509 "${key[@]}" -days 30 -subj /CN=authority -keyout ca.key -out ca.crt
    openssl req -x509 "${key[@]}" -days 30 -subj /CN=stranger -keyout stranger.key -out stranger.crt
    for name in localhost certified; do
        echo "subjectAltName=DNS:$name" >"$name.ext"
        openssl req "${key[@]}" -subj "/CN=$name" -keyout "$name.key" -out "$name.csr"
        openssl x509 -req -days 30 -in "$name.csr" -CA ca.crt -CAkey ca.key -CAcreateserial \
            -extfile "$name.ext" -out "$name.crt"
    done
    chmod 600 ./*.key
)

# Runs a command, and shows its output only if it fails.
quietly() {
    "$@" >"$dir/postgres-setup.log" 2>&1 || {
        cat "$dir/postgres-setup.log" >&2
        return 1
    }
}

start() {
    # The server's files are not under DIR, which the server's user may be unable to enter, and
    # whose path may be too long for a socket.
    home=$(mktemp -d /tmp/cairnflow-postgres.XXXXXX)
    echo "$home" >"$dir/postgres-home"
    trap stop EXIT
    local password
    password=$(openssl rand -hex 12)
    echo "$password" >"$home/password"
    quietly make_certificates
    chown -R "$(as_owner id -u)" "$home"
    quietly as_owner "$bindir/initdb" --no-sync --encoding UTF8 --locale C --username cairnflow \
        --pwfile "$home/password" --auth md5 "$home/data"

    cat >>"$home/data/postgresql.conf" <<CONF
listen_addresses = '127.0.0.1'
unix_socket_directories = '$home'
max_connections = 200
fsync = off
password_encryption = scram-sha-256
timezone = 'America/New_York'
ssl = on
ssl_ca_file = '$home/ca.crt'
ssl_cert_file = '$home/localhost.crt'
ssl_key_file = '$home/localhost.key'
CONF
    # "md5" means SCRAM for every role but the first, whose many logins SCRAM would slow down.
    cat >"$home/data/pg_hba.conf" <<CONF
local     all all                     md5
hostssl   all certified  127.0.0.1/32 cert
hostnossl all tls_only   127.0.0.1/32 reject
hostssl   all plain_only 127.0.0.1/32 reject
host      all all        127.0.0.1/32 md5
CONF

    # Binding is the only test of a port that cannot race with another process.
    for _ in 1 2 3 4 5 6 7 8; do
        local port=$((20000 + RANDOM % 12000))
        if as_owner "$bindir/pg_ctl" start --wait --pgdata "$home/data" --log "$home/log" \
            -o "-p $port" >/dev/null 2>&1; then
            trap - EXIT
            echo "CAIRNFLOW_TEST_POSTGRES_URL=postgresql://cairnflow:$password@127.0.0.1:$port/postgres"
            echo "CAIRNFLOW_TEST_POSTGRES_HOME=$home"
            return
        fi
    done
    echo "Postgres did not start:" >&2
    tail "$home/log" >&2
    return 1
}

stop() {
    [ -f "$dir/postgres-home" ] || return 0
    home=$(cat "$dir/postgres-home")
    if [ -f "$home/data/postmaster.pid" ]; then
        quietly as_owner "$bindir/pg_ctl" stop --wait --mode immediate --pgdata "$home/data"
    fi
    rm -rf "$home" "$dir/postgres-home"
}

[ $# = 2 ] || usage
dir=$2
case $1 in
start)
    bindir=$(find_bindir)
    mkdir -p "$dir"
    start
    ;;
stop)
    [ -f "$dir/postgres-home" ] || exit 0
    bindir=$(find_bindir)
    stop
    ;;
*) usage ;;
esac
