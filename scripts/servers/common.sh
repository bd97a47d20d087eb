# What minio.sh and hdfs.sh share. Each sets `name`, defines `start`, and ends with `main "$@"`.
# shellcheck shell=bash

cache=${XDG_CACHE_HOME:-$HOME/.cache}/cairnflow

unavailable() {
    echo "$*" >&2
    exit 3
}

# Starts the server in the background. One of its arguments must be under `$home`.
launch() {
    nohup "$@" >"$home/log" 2>&1 </dev/null &
    echo $! >"$home/pid"
}

# Looks at the arguments too, since the process id may have passed to another program.
is_running() {
    [ -f "$home/pid" ] && [[ $(ps -ww -o args= -p "$(cat "$home/pid")") == *"$home"* ]]
}

# Waits until the command succeeds. Fails if the server exits, or after five minutes.
await() {
    local deadline=$((SECONDS + 300))
    until "$@"; do
        if [ "$SECONDS" -ge "$deadline" ] || ! kill -0 "$(cat "$home/pid")" 2>/dev/null; then
            return 1
        fi
        sleep 0.2
    done
}

failed() {
    echo "The $name server did not start:" >&2
    tail -n 30 "$home/log" >&2
    exit 1
}

halt() {
    if is_running; then
        kill -9 "$(cat "$home/pid")"
        while is_running; do sleep 0.1; done
    fi
}

stop() {
    halt
    rm -rf "$home"
}

main() {
    case $#:${1:-} in
    2:start | 2:stop) ;;
    *)
        echo "usage: $0 start|stop DIR" >&2
        exit 2
        ;;
    esac
    [ "$1" = start ] || [ -d "$2" ] || exit 0
    mkdir -p "$2"
    home=$(cd "$2" && pwd -P)/cairnflow-$name
    stop
    if [ "$1" = start ]; then
        mkdir "$home"
        trap stop EXIT
        start
        trap - EXIT
    fi
}
