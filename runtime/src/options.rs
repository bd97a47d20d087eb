//! The settings under `cairnflow.`.

use std::any::Any;
use std::num::NonZeroU64;

use datafusion::common::{Result, config_datafusion_err, config_err};
use datafusion::config::{ConfigEntry, ConfigExtension, ConfigOptions, ExtensionOptions};

/// What `SET cairnflow.<name>` changes. Setting any of them to 0 restores its default.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct LoopOptions {
    /// Rounds between checkpoints. By default they are spaced by time, to cost under 5% of the run.
    pub checkpoint_interval: Option<NonZeroU64>,
    /// The round at which a loop that has not converged fails. By default there is none.
    pub max_iterations: Option<NonZeroU64>,
    /// The rows that a round must start from to be sent to a cluster. The default is 100,000.
    pub cluster_min_rows: Option<NonZeroU64>,
}

impl LoopOptions {
    /// A session's settings.
    pub(crate) fn of(config: &ConfigOptions) -> Self {
        config.extensions.get().cloned().unwrap_or_default()
    }

    pub(crate) fn least_cluster_rows(&self) -> u64 {
        self.cluster_min_rows.map_or(100_000, NonZeroU64::get)
    }
}

impl ConfigExtension for LoopOptions {
    const PREFIX: &'static str = "cairnflow";
}

impl ExtensionOptions for LoopOptions {
    fn as_any(&self) -> &dyn Any {
        self
    }

    fn as_any_mut(&mut self) -> &mut dyn Any {
        self
    }

    fn cloned(&self) -> Box<dyn ExtensionOptions> {
        Box::new(self.clone())
    }

    fn set(&mut self, key: &str, value: &str) -> Result<()> {
        let setting = match key {
            "checkpoint_interval" => &mut self.checkpoint_interval,
            "max_iterations" => &mut self.max_iterations,
            "cluster_min_rows" => &mut self.cluster_min_rows,
            _ => {
                return config_err!(
                    "there is no setting cairnflow.{key}: try cairnflow.checkpoint_interval, cairnflow.max_iterations \
                     or cairnflow.cluster_min_rows"
                );
            }
        };
        let unit = if key == "cluster_min_rows" { "rows" } else { "rounds" };
        let invalid = |_| config_datafusion_err!("cairnflow.{key} takes a number of {unit}, or 0, not '{value}'");
        *setting = NonZeroU64::new(value.parse().map_err(invalid)?);
        Ok(())
    }

    fn entries(&self) -> Vec<ConfigEntry> {
        let entry = |key: &str, value: Option<NonZeroU64>, description| ConfigEntry {
            key: format!("{}.{key}", Self::PREFIX),
            value: Some(value.map_or(0, NonZeroU64::get).to_string()),
            description,
        };
        vec![
            entry("checkpoint_interval", self.checkpoint_interval, "Rounds between checkpoints; 0 spaces them by time"),
            entry("max_iterations", self.max_iterations, "Rounds after which an unconverged loop fails; 0 is no limit"),
            entry("cluster_min_rows", self.cluster_min_rows, "Rows from which a round goes to a cluster; 0 is 100000"),
        ]
    }
}
