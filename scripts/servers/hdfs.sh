#!/usr/bin/env bash
# Starts and stops a throwaway HDFS for the tests, on spare loopback ports.
#
#   hdfs.sh start DIR   prints NAME=value lines to export; exits with 3 if HDFS cannot be had
#   hdfs.sh stop DIR
#
# Needs JDK 17 or later. Maven fetches Hadoop's mini-cluster into ~/.cache/cairnflow.
set -euo pipefail

name=hdfs
# shellcheck source=scripts/servers/common.sh
source "$(dirname "$0")/common.sh"

version=3.5.0
jars=$cache/hadoop-$version
artifacts=(
    org.apache.hadoop:hadoop-client-{api,runtime,minicluster}:"$version"
    commons-logging:commons-logging:1.3.0
    org.slf4j:slf4j-{api,simple}:1.7.36
    org.junit.jupiter:junit-jupiter-api:5.13.3
)

fetch_jars() {
    local artifact file
    for artifact in "${artifacts[@]}"; do
        file=${artifact#*:}
        [ ! -f "$jars/${file/:/-}.jar" ] || continue
        command -v mvn >/dev/null || unavailable "HDFS is not installed. Put Maven's mvn on PATH."
        # By way of `$home`, so that an interrupted copy is not taken for a whole one.
        (cd "$home" && mvn --quiet --batch-mode dependency:copy -Dartifact="$artifact" \
            -DoutputDirectory="$home/fetched" >&2) || unavailable "Maven could not fetch $artifact."
        mkdir -p "$jars"
        mv "$home"/fetched/*.jar "$jars"
    done
}

start() {
    [[ $(javac -version 2>&1) =~ javac\ ([0-9]+) && ${BASH_REMATCH[1]} -ge 17 ]] ||
        unavailable "HDFS needs JDK 17 or later on PATH."
    fetch_jars
    mkdir "$home/tmp"
    launch java -Xmx1g -XX:+UseSerialGC -XX:TieredStopAtLevel=1 -Djava.io.tmpdir="$home/tmp" \
        -Dorg.slf4j.simpleLogger.defaultLogLevel=warn -cp "$jars/*" \
        "$(dirname "$0")/MiniHdfs.java" "$home"
    await test -f "$home/settings" || failed
    cat "$home/settings"
}

main "$@"
