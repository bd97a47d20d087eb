//! How the command ends when a statement does not succeed.

use std::io::ErrorKind;
use std::process::ExitCode;

use cairnflow::stores::redact;
use datafusion::common::DataFusionError;

/// Why statements stopped before their end.
pub(crate) enum Failure {
    Error(String),
    Interrupted,
    /// The reader of the results has gone, as `head` does.
    OutputClosed,
}

impl Failure {
    /// Tells the user, and gives the exit status that a shell would for the same cause.
    pub(crate) fn report(self) -> ExitCode {
        match self {
            Self::Error(message) => {
                eprintln!("error: {}", redact(&message));
                ExitCode::FAILURE
            }
            Self::Interrupted => {
                eprintln!("interrupted: the same statement carries on from its last checkpoint");
                ExitCode::from(130)
            }
            Self::OutputClosed => ExitCode::from(141),
        }
    }
}

impl From<DataFusionError> for Failure {
    fn from(error: DataFusionError) -> Self {
        let mut error = &error;
        loop {
            error = match error {
                DataFusionError::Shared(inner) => inner,
                DataFusionError::Diagnostic(_, inner) => inner,
                DataFusionError::SQL(syntax, _) => return Self::Error(syntax.to_string()),
                other => return Self::Error(other.message().into_owned()),
            }
        }
    }
}

impl From<std::io::Error> for Failure {
    fn from(error: std::io::Error) -> Self {
        if error.kind() == ErrorKind::BrokenPipe { Self::OutputClosed } else { Self::Error(error.to_string()) }
    }
}
