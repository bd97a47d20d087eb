//! `CREATE MODEL` and the calls on a model.

mod awkward_input;
mod calls;
mod csv;
mod evaluation;
mod memory;
mod quality;
mod spark;
mod statements;
mod tuning;
