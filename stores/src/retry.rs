//! Riding out a store's passing failures.

use std::time::Duration;

use tokio::time::{Instant, sleep};

use crate::{Error, Result};

/// How long a failing store call is repeated, with growing pauses.
#[derive(Clone, Copy, Debug)]
pub struct Retry {
    /// The first pause. Each one after it is twice as long, up to 256 times this.
    pub first_pause: Duration,
    /// The limit for a call whose failure loses no work.
    pub brief: Duration,
    /// The limit for a call that saves a finished model.
    pub patient: Duration,
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            first_pause: Duration::from_millis(20),
            brief: Duration::from_secs(3),
            patient: Duration::from_secs(600),
        }
    }
}

impl Retry {
    /// The same policy for calls that must not be given up lightly.
    pub(crate) fn patiently(self) -> Self {
        Self { brief: self.patient, ..self }
    }

    /// Repeats `call` while the back end fails.
    pub(crate) async fn run<T, F: Future<Output = Result<T>>>(self, mut call: impl FnMut() -> F) -> Result<T> {
        let started = Instant::now();
        let mut pause = self.first_pause;
        loop {
            match call().await {
                Err(Error::Backend(cause)) if started.elapsed() + pause <= self.brief => {
                    tracing::warn!(%cause, ?pause, "a store call failed and will be repeated");
                    sleep(pause).await;
                    pause = (pause * 2).min(self.first_pause * 256);
                }
                outcome => return outcome,
            }
        }
    }
}
