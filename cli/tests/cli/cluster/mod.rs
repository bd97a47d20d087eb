//! A scheduler and two executors as separate processes, on loopback.

mod failures;
mod models;
mod postgres;
mod queries;
mod refusals;

use std::fs::{File, read_to_string};
use std::path::PathBuf;
use std::time::{Duration, Instant};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{Cli, Running};

/// So many ratings give each of two executors a block on each side.
const TWO_BLOCKS: usize = 280_000;

/// Their users fill more than one part of a table of factors.
fn ratings(count: usize) -> String {
    format!("SELECT n * 7 % 20011 AS user, n * n % 1009 AS item, n % 11 % 5 + 1 AS rating FROM range({count}) t(n)")
}

/// A scheduler or an executor, in a folder of its own.
struct Server {
    process: Option<Running>,
    log: PathBuf,
    _folder: TempDir,
}

impl Server {
    fn start(cli: &Cli, arguments: &[&str], variables: &[(&str, &str)]) -> Self {
        let folder = TempDir::new().unwrap();
        let (log, mut command) = (folder.path().join("log"), cli.command(arguments));
        command.current_dir(&folder).env("TMPDIR", folder.path()).env("CAIRNFLOW_LOG", "info").env_remove("PGPASSWORD");
        command.envs(variables.iter().copied()).stderr(File::create(&log).unwrap());
        Self { process: Some(Running(command.spawn().unwrap())), log, _folder: folder }
    }

    fn log(&self) -> String {
        read_to_string(&self.log).unwrap()
    }

    fn count(&self, text: &str) -> usize {
        self.log().matches(text).count()
    }

    fn await_count(&self, text: &str, count: usize) {
        let deadline = Instant::now() + Duration::from_secs(300);
        while self.count(text) < count {
            assert!(Instant::now() < deadline, "'{text}' never came:\n{}", self.log());
            std::thread::sleep(Duration::from_millis(10));
        }
    }

    /// As `kill -9` does.
    fn kill(&mut self) {
        self.process = None;
    }
}

struct Cluster<'a> {
    cli: &'a Cli,
    url: String,
    scheduler: Server,
    executors: Vec<Server>,
}

/// The last thing that an executor says as it starts.
const JOINED: &str = "flight server listening";

impl<'a> Cluster<'a> {
    fn start(cli: &'a Cli) -> Self {
        let mut cluster = Self::without_executors(cli, &[]);
        cluster.add_executor(&[], &[]);
        cluster.add_executor(&[], &[]);
        cluster
    }

    fn without_executors(cli: &'a Cli, variables: &[(&str, &str)]) -> Self {
        let scheduler = Server::start(cli, &["scheduler", "--port", "0"], variables);
        scheduler.await_count("\n", 1);
        let url = scheduler.log().lines().next().unwrap().strip_prefix("listening at ").unwrap().to_owned();
        Self { cli, url, scheduler, executors: Vec::new() }
    }

    fn add_executor(&mut self, options: &[&str], variables: &[(&str, &str)]) {
        let arguments = ["executor", "--threads", "1", "--scheduler", self.url.strip_prefix("df://").unwrap()];
        let executor = Server::start(self.cli, &[&arguments, options].concat(), variables);
        executor.await_count(JOINED, 1);
        self.executors.push(executor);
    }

    fn rows(&self, script: &str) -> Vec<Value> {
        let (rows, _) = self.cli.succeed(&["--cluster", &self.url, "--format", "json", "-c", script]);
        rows.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// The error of a script that must fail.
    fn error(&self, script: &str) -> String {
        let output = self.cli.output(&["--cluster", &self.url, "-c", script]);
        let error = String::from_utf8(output.stderr).unwrap();
        assert_eq!(output.status.code(), Some(1), "{error}");
        error
    }

    fn assert_every_executor(&self, ran: &str) {
        for executor in &self.executors {
            assert!(executor.count(ran) > 0, "an executor never logged '{ran}':\n{}", executor.log());
        }
    }
}

/// Writes a query's rows as two files beside the store, and returns their folder.
fn write_table(cli: &Cli, name: &str, query: &str, halved_by: &str) -> String {
    let folder = format!("{}/tables/{name}/", cli.store());
    cli.rows(
        &[0, 1]
            .map(|half| {
                format!("COPY (SELECT * FROM ({query}) WHERE {halved_by} % 2 = {half}) TO '{folder}{half}.parquet';")
            })
            .concat(),
    );
    folder
}

/// The checksum of each of a model's files but its history, which has timings, and then its losses and metadata.
fn fingerprint(cli: &Cli, model: &str) -> (Vec<(String, String)>, Vec<Value>) {
    let store = if cli.store().contains("://") { cli.store().into() } else { cli.folder.path().join(cli.store()) };
    let store = cairnflow::stores::Store::open(store.to_str().unwrap()).unwrap();
    let manifest = tokio::runtime::Runtime::new().unwrap().block_on(store.models().get(model)).unwrap().unwrap();
    let files = manifest.files.into_iter().filter(|file| !file.name.starts_with("training_info"));
    let mut rows = cli.rows(&format!("SELECT loss, eval_loss FROM ML.TRAINING_INFO(MODEL {model})"));
    rows.push(manifest.metadata);
    (files.map(|file| (file.name, file.checksum)).collect(), rows)
}
