//! Training and recommending give what one machine gives, bit for bit.

use super::{Cluster, TWO_BLOCKS, fingerprint, ratings, write_table};
use crate::support::Cli;

fn create(name: &str, options: &str, query: &str) -> String {
    format!("CREATE OR REPLACE MODEL {name} OPTIONS (model_type = 'matrix_factorization', {options}) AS {query}")
}

fn assert_same_model(cluster: &Cluster, options: &str, query: &str) {
    cluster.cli.rows(&create("here", options, query));
    cluster.rows(&create("there", options, query));
    assert_eq!(fingerprint(cluster.cli, "there"), fingerprint(cluster.cli, "here"), "{options}");
}

fn trains_and_recommends_as_one_machine_does(cli: &Cli) {
    let mut cluster = Cluster::without_executors(cli, &[]);
    cluster.add_executor(&[], &[]);
    // This one cannot keep its blocks in memory.
    cluster.add_executor(&["--memory-limit", "12M"], &[]);
    let query = format!("SELECT * FROM '{}'", write_table(cli, "ratings", &ratings(2 * TWO_BLOCKS), "item"));
    assert_same_model(&cluster, "num_factors = 8, max_iterations = 3, data_split_eval_fraction = 0.1", &query);

    let recommend = "SELECT * FROM ML.RECOMMEND(MODEL there, top_k => 1)";
    let rows = cluster.rows(recommend);
    assert!(rows.len() == 20011 && rows == cli.rows(recommend));
    for task in ["stash", "deal", "build_users", "build_items", "solve", "recommend"] {
        cluster.assert_every_executor(&format!("ran als.{task}"));
    }
    assert!(!cli.folder.path().join(".cairnflow/scratch").exists());
}

#[test]
fn on_a_shared_folder() {
    trains_and_recommends_as_one_machine_does(&Cli::new());
}

#[test]
fn on_s3() {
    Cli::on_server("CAIRNFLOW_TEST_S3_URL").inspect(trains_and_recommends_as_one_machine_does);
}

#[test]
fn every_kind_of_training_gives_the_same_model() {
    let cli = Cli::new();
    let cluster = Cluster::start(&cli);
    let query = format!("SELECT * FROM '{}'", write_table(&cli, "ratings", &ratings(TWO_BLOCKS), "user"));
    let tuned = "feedback_type = 'implicit', num_factors = HPARAM_CANDIDATES([4, 20]), max_iterations = 2";
    assert_same_model(&cluster, tuned, &query);

    let small = ratings(5000);
    cli.rows(&format!("COPY (SELECT 'u' || user AS user, item, rating FROM ({small})) TO 'small.csv'"));
    let stashed = || cluster.executors.iter().map(|executor| executor.count("ran als.stash")).sum::<usize>();
    let before = stashed();
    assert_same_model(&cluster, "nonnegative = true, num_factors = 4, max_iterations = 2", "SELECT * FROM 'small.csv'");
    assert!(stashed() > before, "the driver read the CSV file");

    // The driver makes these rows.
    cli.rows(&create("old", "max_iterations = 1", &small));
    assert_same_model(&cluster, "warm_start_from = 'old', solver = 'exact', max_iterations = 2", &small);
}

#[test]
fn bad_ratings_get_the_error_that_one_machine_gives() {
    let cli = Cli::new();
    let cluster = Cluster::start(&cli);
    let ratings = "SELECT n AS user, n % 7 AS item, nullif(n % 5, 0) AS rating FROM range(100) t(n)";
    let table = write_table(&cli, "ratings", ratings, "user");
    for (filter, cause) in [("true", "in 20 rows"), ("user < 0", "has no rows")] {
        let statement = create("m", "num_factors = 2", &format!("SELECT * FROM '{table}' WHERE {filter}"));
        let error = cluster.error(&statement);
        assert!(error.contains(cause) && error.as_bytes() == cli.output(&["-c", &statement]).stderr, "{error}");
    }
}
