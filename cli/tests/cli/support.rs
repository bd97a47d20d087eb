//! The command, run in a scratch folder.

use std::io::Write;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

pub(crate) struct Cli {
    pub(crate) folder: TempDir,
    store: Option<String>,
}

/// A process that is killed, as by `kill -9`, when this is dropped.
pub(crate) struct Running(pub(crate) Child);

impl Drop for Running {
    fn drop(&mut self) {
        self.0.kill().ok();
        self.0.wait().ok();
    }
}

impl Cli {
    pub(crate) fn new() -> Self {
        Self { folder: TempDir::new().unwrap(), store: None }
    }

    /// With its store in a new folder on the server that a variable names.
    pub(crate) fn on_server(variable: &str) -> Option<Self> {
        let cli = Self::new();
        let store = format!(
            "{}/cli{}",
            server(variable)?.trim_end_matches('/'),
            cli.folder.path().file_name()?.to_str()?.replace('.', "-")
        );
        Some(Self { store: Some(store), ..cli })
    }

    pub(crate) fn store(&self) -> &str {
        self.store.as_deref().unwrap_or(".cairnflow")
    }

    pub(crate) fn command(&self, arguments: &[&str]) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_cairnflow"));
        command.current_dir(&self.folder).args(arguments).env_remove("CAIRNFLOW_STORE").env_remove("OPENLINEAGE_URL");
        command.envs(self.store.iter().map(|store| ("CAIRNFLOW_STORE", store))).stdin(Stdio::null());
        command
    }

    pub(crate) fn output(&self, arguments: &[&str]) -> Output {
        self.command(arguments).output().unwrap()
    }

    /// The standard output and error of a command that must succeed.
    pub(crate) fn succeed(&self, arguments: &[&str]) -> (String, String) {
        let Output { status, stdout, stderr } = self.output(arguments);
        let (stdout, stderr) = (String::from_utf8(stdout).unwrap(), String::from_utf8(stderr).unwrap());
        assert!(status.success(), "{arguments:?}: {stderr}");
        (stdout, stderr)
    }

    pub(crate) fn rows(&self, script: &str) -> Vec<Value> {
        self.succeed(&["--format", "json", "-c", script])
            .0
            .lines()
            .map(|line| serde_json::from_str(line).unwrap())
            .collect()
    }

    pub(crate) fn spawn(&self, arguments: &[&str]) -> Running {
        Running(self.command(arguments).stdout(Stdio::null()).stderr(Stdio::null()).spawn().unwrap())
    }

    /// Waits until another process has committed a checkpoint past `iteration`, and returns the newest one's.
    pub(crate) fn await_checkpoint(&self, iteration: u64, running: &mut Running) -> u64 {
        let deadline = Instant::now() + Duration::from_secs(300);
        loop {
            let newest = self.rows("SELECT max(iteration) AS newest FROM cairnflow.checkpoints")[0]["newest"].as_u64();
            if let Some(newest) = newest.filter(|&newest| newest > iteration) {
                return newest;
            }
            assert!(running.0.try_wait().unwrap().is_none() && Instant::now() < deadline, "no checkpoint came");
        }
    }
}

/// A server's URL, or `None` after saying that the test is skipped. CI must have every server.
pub(crate) fn server(variable: &str) -> Option<String> {
    let url = std::env::var(variable).ok().filter(|url| !url.is_empty());
    if url.is_none() {
        assert!(std::env::var("CI").as_deref() != Ok("true"), "CI must set {variable}");
        // Unlike `eprintln!`, this is shown for a test that passes.
        let line = format!("skipped {}: {variable} is not set\n", std::thread::current().name().unwrap());
        std::io::stderr().write_all(line.as_bytes()).unwrap();
    }
    url
}

/// The output of a script that must succeed.
pub(crate) fn psql(url: &str, script: &str) -> String {
    let output = Command::new("psql").args(["-XAtq", "-v", "ON_ERROR_STOP=1", url, "-c", script]).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}
