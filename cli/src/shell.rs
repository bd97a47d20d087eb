//! The interactive shell.

use cairnflow::split_statements;
use rustyline::DefaultEditor;
use rustyline::error::ReadlineError;

use crate::failure::Failure;
use crate::runner::{Runner, interruptible, settle};

const HELP: &str = "\
End a statement with a semicolon. Ctrl-C stops one, and Ctrl-D or \\q leaves.
  SELECT * FROM 'ratings.csv' LIMIT 5;
  CREATE MODEL m OPTIONS (model_type = 'matrix_factorization') AS SELECT * FROM 'ratings.csv';
  SELECT * FROM ML.RECOMMEND(MODEL m, top_k => 10);
  SHOW MODELS;";

/// History stays in memory, because statements can hold passwords.
pub(crate) async fn run(runner: Runner) -> Result<(), Failure> {
    let mut editor = DefaultEditor::new().map_err(|error| Failure::Error(error.to_string()))?;
    eprintln!("Cairnflow {}. Type help for a start.", env!("CARGO_PKG_VERSION"));
    let mut pending = String::new();
    loop {
        let line = match editor.readline(if pending.is_empty() { "cairnflow> " } else { "        -> " }) {
            Ok(line) => line,
            Err(ReadlineError::Interrupted) => {
                pending.clear();
                continue;
            }
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(Failure::Error(error.to_string())),
        };
        match line.trim().trim_end_matches(';') {
            "\\q" | "quit" | "exit" if pending.is_empty() => return Ok(()),
            "\\?" | "help" if pending.is_empty() => eprintln!("{HELP}"),
            _ => pending.extend([&line, "\n"]),
        }

        if split_statements(&pending).1.is_empty() {
            let (script, running) = (std::mem::take(&mut pending), runner.clone());
            editor.add_history_entry(script.trim()).ok();
            if let Err(failure) = interruptible(async move { running.run_script(&script).await }).await {
                settle(&runner.session).await;
                failure.report();
            }
        }
    }
}
