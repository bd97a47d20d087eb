//! Ballista logs through the `log` crate, and Cairnflow through `tracing`.

use log::{Level, LevelFilter, Log, Metadata, Record};
use tracing::level_filters::LevelFilter as TracingFilter;

/// Sends Ballista's log to the `tracing` subscriber that is set, unless the program has a `log` logger.
pub fn forward_logs() {
    let level = match TracingFilter::current() {
        TracingFilter::OFF => LevelFilter::Off,
        TracingFilter::ERROR => LevelFilter::Error,
        TracingFilter::WARN => LevelFilter::Warn,
        TracingFilter::INFO => LevelFilter::Info,
        _ => LevelFilter::Debug,
    };
    if log::set_logger(&Forward).is_ok() {
        log::set_max_level(level);
    }
}

struct Forward;

impl Log for Forward {
    /// Other libraries log what they send, which may be a credential.
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        metadata.target().starts_with("ballista")
    }

    fn log(&self, record: &Record<'_>) {
        match record.level() {
            _ if !self.enabled(record.metadata()) => {}
            Level::Error => tracing::error!(target: "ballista", "{}", record.args()),
            Level::Warn => tracing::warn!(target: "ballista", "{}", record.args()),
            Level::Info => tracing::info!(target: "ballista", "{}", record.args()),
            Level::Debug | Level::Trace => tracing::debug!(target: "ballista", "{}", record.args()),
        }
    }

    fn flush(&self) {}
}
