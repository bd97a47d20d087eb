#!/usr/bin/env bash
# Uses the last commit from outside the checkout, in the three ways that people get Cairnflow:
# `cargo install` from git, the packaged crates, and a new crate that depends on `cairnflow`.
# The builds have the workspace's debug profile and features, so that they share its build of DataFusion.
set -euo pipefail
cd "$(dirname "$0")/.."
root=$PWD
export CARGO_TARGET_DIR=${CARGO_TARGET_DIR:-$root/target}
version=$(cargo pkgid | sed 's/.*[#@]//')
# Always the same folder, so that each run's build products replace the last one's.
outside=${XDG_CACHE_HOME:-$HOME/.cache}/cairnflow/outside
rm -rf "$outside"
mkdir -p "$outside/crates/embed/src" "$outside/job"
git clone --quiet "$root" "$outside/source"

main_job() (
    cd "$outside/job"
    "$1" --quiet --store "$(mktemp -d "$PWD/store.XXXX")" -f "$root/examples/quickstart.sql" | grep 'horror fan 7 .*horror'
)

echo "== cargo install from git"
cargo install --quiet --locked --debug --features cluster --git "file://$outside/source" --root "$outside" cairnflow-cli
main_job "$outside/bin/cairnflow"

echo "== The packaged crates"
rm -rf "$CARGO_TARGET_DIR/package"
(cd "$outside/source" && cargo package --quiet --locked --workspace --no-verify)
cd "$outside/crates"
{
    printf '[workspace]\nmembers = ["embed", "cairnflow-cli-%s"]\nresolver = "3"\n\n' "$version"
    sed -n '/^\[profile\.dev/,/^$/p' "$root/Cargo.toml"
    echo '[patch.crates-io]'
    for crate in "$CARGO_TARGET_DIR"/package/*.crate; do
        tar -xmzf "$crate"
        name=$(basename "$crate" "-$version.crate")
        [ "$name" = cairnflow-cli ] || echo "$name = { path = \"$name-$version\" }"
    done
} >Cargo.toml
cp "cairnflow-cli-$version/Cargo.lock" .
cp "cairnflow-$version/examples/embed.rs" embed/src/main.rs
cat >embed/Cargo.toml <<MANIFEST
[package]
name = "embed"
edition = "2024"

[dependencies]
cairnflow = "$version"
tokio = { version = "1", features = ["macros", "rt-multi-thread"] }
MANIFEST
cargo build --quiet --workspace --all-features
main_job "$CARGO_TARGET_DIR/debug/cairnflow"

echo "== A new crate"
"$CARGO_TARGET_DIR/debug/embed" | grep 'bob should try honey'
# By itself, with no other crate to turn on features for it.
cargo check --quiet --package embed
