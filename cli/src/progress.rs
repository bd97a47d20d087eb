//! The progress bar and notices, on standard error.

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use cairnflow::runtime::{Observer, Phase, Progress};
use indicatif::{HumanDuration, ProgressBar, ProgressStyle};
use parking_lot::Mutex;

/// How often a terminal is redrawn, and how often anything else is sent a line.
const BAR_INTERVAL: Duration = Duration::from_millis(100);
const LINE_INTERVAL: Duration = Duration::from_secs(10);

pub(crate) struct Reporter {
    is_quiet: bool,
    is_terminal: bool,
    shown: Mutex<Option<Shown>>,
}

/// The loop on display. Where loops nest, it is the one that reported last.
struct Shown {
    bar: ProgressBar,
    job: String,
    phase: Phase,
    /// When the phase began, and at which iteration.
    since: (Instant, u64),
    drawn: Instant,
}

impl Reporter {
    pub(crate) fn new(is_quiet: bool) -> Self {
        Self { is_quiet, is_terminal: std::io::stderr().is_terminal(), shown: Mutex::new(None) }
    }

    pub(crate) fn clear(&self) {
        if let Some(shown) = self.shown.lock().take() {
            shown.bar.finish_and_clear();
        }
    }

    fn begin(&self, progress: &Progress<'_>) -> Shown {
        let length = progress.iterations.filter(|_| progress.phase == Phase::Iterating);
        let template =
            if length.is_some() { "{prefix} [{bar:24}] {wide_msg}" } else { "{prefix} {spinner} {wide_msg}" };
        let style = ProgressStyle::with_template(template).expect("the templates are valid").progress_chars("=> ");
        let bar = if self.is_terminal { ProgressBar::no_length() } else { ProgressBar::hidden() };
        let bar = bar.with_style(style).with_prefix(progress.job.to_owned());
        bar.set_length(length.unwrap_or(0));
        if self.is_terminal {
            bar.enable_steady_tick(BAR_INTERVAL);
        }
        let now = Instant::now();
        let shown = Shown {
            bar,
            job: progress.job.to_owned(),
            phase: progress.phase,
            since: (now, progress.iteration),
            drawn: now,
        };
        shown.draw(progress);
        shown
    }
}

impl Shown {
    fn draw(&self, progress: &Progress<'_>) {
        let mut parts = vec![match (progress.phase, progress.iterations) {
            (Phase::Preparing, _) => "reading".to_owned(),
            (Phase::Iterating, Some(total)) => format!("iteration {}/{total}", progress.iteration),
            (Phase::Iterating, None) => format!("iteration {}", progress.iteration),
            (Phase::Finishing | Phase::Done, _) => "finishing".to_owned(),
        }];
        parts.extend(progress.loss.map(|loss| format!("loss {loss:.5}")));
        let done = progress.iteration.saturating_sub(self.since.1);
        if let Some(total) = progress.iterations.filter(|_| done > 0) {
            let seconds =
                self.since.0.elapsed().as_secs_f64() / done as f64 * total.saturating_sub(progress.iteration) as f64;
            parts.extend(Duration::try_from_secs_f64(seconds).map(|left| format!("{} left", HumanDuration(left))));
        }
        self.bar.set_position(progress.iteration);
        self.bar.set_message(parts.join(", "));
    }
}

impl Observer for Reporter {
    fn progress(&self, progress: &Progress<'_>) {
        if self.is_quiet {
            return;
        }
        let mut slot = self.shown.lock();
        match slot.as_mut().filter(|shown| shown.phase == progress.phase && shown.job == progress.job) {
            Some(shown) if shown.drawn.elapsed() < if self.is_terminal { BAR_INTERVAL } else { LINE_INTERVAL } => {}
            Some(shown) => {
                shown.drawn = Instant::now();
                shown.draw(progress);
                if !self.is_terminal {
                    eprintln!("{}: {}", shown.job, shown.bar.message());
                }
            }
            None => {
                slot.take().inspect(|shown| shown.bar.finish_and_clear());
                *slot = (progress.phase != Phase::Done).then(|| self.begin(progress));
            }
        }
    }

    fn notice(&self, message: &str) {
        match &*self.shown.lock() {
            _ if self.is_quiet => {}
            Some(shown) => shown.bar.suspend(|| eprintln!("{message}")),
            None => eprintln!("{message}"),
        }
    }
}
