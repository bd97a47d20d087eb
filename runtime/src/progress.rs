//! Telling the user how a loop is getting on.

/// Receives progress and notices. Calls come from any thread, so they should return quickly.
pub trait Observer: Send + Sync {
    /// A loop has changed phase or finished a round.
    fn progress(&self, _progress: &Progress<'_>) {}

    /// Something that the user should know, and that is not an error.
    fn notice(&self, message: &str) {
        tracing::info!("{message}");
    }
}

/// Where a loop is.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The loop's name.
    pub job: &'a str,
    /// What it is doing.
    pub phase: Phase,
    /// Rounds complete, counting those before a resume.
    pub iteration: u64,
    /// The most rounds that it will run, where that is known.
    pub iterations: Option<u64>,
    /// The last round's loss, where it has one.
    pub loss: Option<f64>,
}

/// The phases of a loop, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// Reading and arranging the inputs.
    Preparing,
    /// Running rounds. This is reported once before the first, and after each.
    Iterating,
    /// Storing or gathering the result.
    Finishing,
    /// Over, with a result or without.
    Done,
}

/// Sends notices to `tracing`.
pub(crate) struct Unobserved;

impl Observer for Unobserved {}
