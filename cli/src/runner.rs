//! Running statements from arguments, files and pipes.

use std::time::Duration;

use cairnflow::{Parameters, Session, split_statements};
use datafusion::common::runtime::SpawnedTask;
use tokio::io::{AsyncBufReadExt, BufReader};

use crate::arguments::Script;
use crate::failure::Failure;
use crate::output::{self, Format};

const SETTLING_TIME: Duration = Duration::from_secs(5);

/// Runs `work` until it ends or Ctrl-C drops it, which cancels whatever it started.
pub(crate) async fn interruptible(
    work: impl Future<Output = Result<(), Failure>> + Send + 'static,
) -> Result<(), Failure> {
    tokio::select! {
        biased;
        _ = tokio::signal::ctrl_c() => Err(Failure::Interrupted),
        outcome = async { SpawnedTask::spawn(work).await } => outcome.unwrap_or_else(|panic| Err(Failure::Error(panic.to_string()))),
    }
}

/// Gives interrupted runs a little time to record that, and to take their progress bars down.
pub(crate) async fn settle(session: &Session) {
    tokio::time::timeout(SETTLING_TIME, session.settle()).await.ok();
}

#[derive(Clone)]
pub(crate) struct Runner {
    pub(crate) session: Session,
    pub(crate) parameters: Parameters,
    pub(crate) format: Format,
}

impl Runner {
    /// Every file is read first, so that a mistyped name is not found out after hours of work.
    pub(crate) async fn run_scripts(self, scripts: Vec<Script>) -> Result<(), Failure> {
        let read = |script| match script {
            Script::Text(text) => Ok(text),
            Script::File(path) => std::fs::read_to_string(&path)
                .map_err(|error| Failure::Error(format!("cannot read {}: {error}", path.display()))),
        };
        for script in scripts.into_iter().map(read).collect::<Result<Vec<_>, _>>()? {
            self.run_script(&script).await?;
        }
        Ok(())
    }

    /// Runs each statement once a line ends with its semicolon.
    pub(crate) async fn run_standard_input(self) -> Result<(), Failure> {
        let (mut input, mut pending) = (BufReader::new(tokio::io::stdin()), String::new());
        while input.read_line(&mut pending).await? > 0 {
            if pending.trim_end().ends_with(';') && split_statements(&pending).1.is_empty() {
                self.run_script(&std::mem::take(&mut pending)).await?;
            }
        }
        self.run_script(&pending).await
    }

    /// The last statement needs no semicolon.
    pub(crate) async fn run_script(&self, script: &str) -> Result<(), Failure> {
        let (mut statements, last) = split_statements(script.trim_start_matches('\u{feff}'));
        statements.extend(Some(last).filter(|last| !last.is_empty()));
        for statement in statements {
            let rows = self.session.sql_with(statement, &self.parameters).await?.execute_stream().await?;
            output::print(rows, self.format).await?;
        }
        Ok(())
    }
}
