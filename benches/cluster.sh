#!/usr/bin/env bash
# Trains one model in a two-thread process and on two one-thread executors, in turns, and prints the
# seconds of each and the bytes that the cluster's last run moved through the store.
#
#   benches/cluster.sh RATINGS.parquet [RUNS]
#
# The file has the columns user, item and rating. CAIRNFLOW names a build with the feature `cluster`.
set -euo pipefail
ratings=$(realpath "$1")
runs=${2:-3}
cairnflow=$(realpath "${CAIRNFLOW:-target/release/cairnflow}")
folder=$(mktemp -d)
servers=()
trap 'kill "${servers[@]}"; wait; rm -r "$folder"' EXIT
cd "$folder"

await() {
    until grep -qs "$1" "$2"; do sleep 0.1; done
}

"$cairnflow" scheduler --port 0 2>scheduler.log &
servers+=($!)
await 'listening at' scheduler.log
cluster=$(sed -n 's/^listening at //p' scheduler.log)
for executor in 1 2; do
    "$cairnflow" executor --scheduler "$cluster" --threads 1 --log info 2>>"executor-$executor.log" &
    servers+=($!)
    await 'flight server listening' "executor-$executor.log"
done

train="CREATE OR REPLACE MODEL m OPTIONS (model_type = 'matrix_factorization', num_factors = 64, max_iterations = 10)
       AS SELECT * FROM '$ratings'"
for _ in $(seq "$runs"); do
    TIMEFORMAT='one process: %R s'
    time "$cairnflow" --quiet --threads 2 --store here -c "$train" 2>&1
    truncate -s 0 executor-*.log
    TIMEFORMAT='cluster:     %R s'
    time "$cairnflow" --cluster "$cluster" --store there --log info -c "$train" 2>driver.log
done

grep 'stored, with' driver.log
for table in users items seen; do
    cmp <(cat "$(find here -name "$table-*" | sort | tail -n 1 | xargs dirname)/$table"-*) \
        <(cat "$(find there -name "$table-*" | sort | tail -n 1 | xargs dirname)/$table"-*)
done
echo 'The models are the same. Bytes, summed over all processes:'
sed -nE 's/.*: ((ran|blocked) .*) read=([0-9]+) written=([0-9]+).*/\3 \4 \1/p' driver.log executor-*.log |
    awk '{ what = $0; sub(/^[0-9]+ [0-9]+ /, "", what); times[what]++; read[what] += $1; written[what] += $2 }
         END { for (what in times) printf "%-36s %3d times, read %11d, written %11d\n", what, times[what], read[what], written[what] }' |
    sort
