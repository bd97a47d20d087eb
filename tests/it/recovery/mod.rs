//! Checkpoints, resuming, and stores that fail.

mod faulty;
mod formats;
mod lineage;
mod resume;
mod simulation;
