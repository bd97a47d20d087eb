//! What is refused before work starts, and what is safe by default.

use super::Cluster;
use crate::support::Cli;

const TRAIN: &str = "CREATE MODEL m OPTIONS (model_type = 'matrix_factorization') AS
                     SELECT n AS user, n % 3 AS item, 1 AS rating FROM range(9) t(n)";

fn error(cli: &Cli, arguments: &[&str]) -> String {
    let output = cli.output(arguments);
    assert_eq!(output.status.code(), Some(1));
    String::from_utf8(output.stderr).unwrap()
}

#[test]
#[cfg(target_os = "linux")]
fn a_folder_that_executors_do_not_share_is_refused() {
    let cli = Cli::new();
    let cluster = Cluster::start(&cli);
    // As on separate hosts, this path is another folder in each process.
    let refusal = error(&cli, &["--cluster", &cluster.url, "--store", "/proc/self/cwd/store", "-c", TRAIN]);
    assert!(refusal.contains("executor 127.0.0.1:") && refusal.contains("cannot see the store"), "{refusal}");
    let refusal = error(&cli, &["--cluster", &cluster.url, "--store", "memory://", "-c", TRAIN]);
    assert!(refusal.contains("cannot see a store in this process"), "{refusal}");
    assert!(cluster.executors.iter().all(|executor| executor.count("ran als") == 0));
}

#[test]
fn a_bucket_that_one_executor_cannot_read_is_refused() {
    let Some(cli) = Cli::on_server("CAIRNFLOW_TEST_S3_URL") else { return };
    let mut cluster = Cluster::start(&cli);
    cluster.add_executor(&[], &[("AWS_SECRET_ACCESS_KEY", "not-the-secret")]);
    let refusal = cluster.error(TRAIN);
    assert!(refusal.contains("cannot see the store s3://") && !refusal.contains("not-the-secret"), "{refusal}");
    assert!(cli.rows("SELECT * FROM cairnflow.runs").is_empty());
}

#[test]
fn servers_listen_on_loopback_and_bad_addresses_are_explained() {
    let cli = Cli::new();
    let mut cluster = Cluster::start(&cli);
    assert!(cluster.url.starts_with("df://127.0.0.1:"));
    cluster.assert_every_executor("Grpc Server listening on 127.0.0.1:");
    cluster.assert_every_executor("flight server listening on: 127.0.0.1:");

    let port = cluster.url.rsplit(':').next().unwrap();
    assert!(error(&cli, &["scheduler", "--port", port]).contains("cannot listen on 127.0.0.1:"));
    assert!(error(&cli, &["executor", "--scheduler", &cluster.url, "--port", port]).contains("cannot listen on"));
    let refusal = error(&cli, &["--cluster", "df://ann:secret@127.0.0.1:1", "-c", "SELECT 1"]);
    assert!(refusal.contains("df://HOST:PORT") && !refusal.contains("secret"), "{refusal}");
    cluster.executors.clear();
    cluster.scheduler.kill();
    assert!(cluster.error("SELECT 1").contains("cannot reach a scheduler at 127.0.0.1:"));
}
