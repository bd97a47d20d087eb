//! Postgres and Greenplum tables against real servers.
//!
//! `scripts/servers/postgres.sh` starts a Postgres and prints the variables that point here at it.
//! With `CAIRNFLOW_TEST_GREENPLUM_URL` set, the same tests run on that cluster as well.

mod awkward;
mod catalog;
mod connect;
mod faults;
mod insert;
mod memory;
mod packed;
mod pushdown;
mod snapshot;
mod splits;
mod support;
mod types;
