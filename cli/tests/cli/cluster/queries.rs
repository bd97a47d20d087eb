//! Queries and SQL loops give what one machine gives.

use super::{Cluster, write_table};
use crate::support::Cli;

const EDGES: &str =
    "SELECT n % 997 AS src, (n * n + n / 997) % 1499 AS dst, 'e' || (n % 13) AS kind FROM range(3000) t(n)";

#[test]
fn queries_give_the_same_rows() {
    let cli = Cli::new();
    let cluster = Cluster::start(&cli);
    let table = format!("CREATE VIEW e AS SELECT * FROM '{}';", write_table(&cli, "edges", EDGES, "dst"));
    cli.rows(&format!(
        "COPY ({EDGES}) TO 'e.csv.gz' STORED AS CSV OPTIONS ('format.compression' 'gzip'); COPY ({EDGES}) TO 'e.csv'"
    ));

    // Each with the operator that must be on the cluster, if any.
    let queries = [
        ("SELECT kind, count(*) n, avg(src) a, count(DISTINCT dst) d FROM e GROUP BY 1 ORDER BY 1", "AggregateExec"),
        ("SELECT * FROM e WHERE dst > 700 ORDER BY dst DESC, src, kind LIMIT 7", "SortExec(TopK)"),
        ("SELECT count(*) n, sum(b.dst) s FROM e a FULL JOIN e b ON a.dst = b.src", "SortMergeJoinExec"),
        ("SELECT src, rank() OVER (PARTITION BY kind ORDER BY src) r FROM e ORDER BY 1, 2", "BoundedWindowAggExec"),
        ("SELECT src FROM e UNION SELECT dst FROM e ORDER BY 1", "UnionExec"),
        ("SELECT sum(v * src) s FROM e JOIN (VALUES ('e1', 2), ('e2', 3)) t(k, v) ON k = kind", "SortMergeJoinExec"),
        ("SELECT kind, sum(src) s FROM 'e.csv' GROUP BY 1 ORDER BY 1", "AggregateExec"),
        ("SELECT count(*) n FROM (SELECT * FROM e WHERE src > 5 LIMIT 1700)", "DataSourceExec"),
        ("SELECT count(*) n FROM e WHERE dst NOT IN (SELECT nullif(src, -1) FROM e)", "DataSourceExec"),
        ("SELECT count(*) n FROM e a LEFT JOIN e b ON a.src > b.dst + 990", "DataSourceExec"),
        ("SELECT count(*) n FROM e WHERE src > (SELECT avg(dst) FROM e)", "AggregateExec"),
        ("SELECT sum(src) s FROM 'e.csv.gz'", ""),
    ];
    let script: String = queries.iter().map(|(query, _)| format!("{query};")).collect();
    assert!(cluster.rows(&format!("{table} {script}")) == cli.rows(&format!("{table} {script}")));
    // One task is the roll call's.
    assert!(cluster.executors.iter().all(|executor| executor.count("Finished task") > queries.len() / 2));

    let explained: String = queries.iter().map(|(query, _)| format!("EXPLAIN FORMAT indent {query};")).collect();
    let plans = cluster.rows(&format!("{table} {explained}"));
    let plans: Vec<_> = plans.iter().filter(|row| row["plan_type"] == "physical_plan").collect();
    assert_eq!(plans.len(), queries.len());
    for (plan, (query, operator)) in plans.into_iter().zip(queries) {
        let plan = plan["plan"].as_str().unwrap();
        let sent: String = plan.lines().filter(|line| line.contains("ClusterExec")).collect();
        assert!(sent.contains(operator) && sent.is_empty() == operator.is_empty(), "{query}:\n{plan}");
    }

    let error = cluster.error(&format!("{table} SELECT sum(CAST(kind AS INT)) FROM e"));
    assert!(error.contains("on the cluster: Cannot cast string 'e"), "{error}");
}

fn loops_give_the_same_answer(cli: &Cli) {
    let cluster = Cluster::start(cli);
    let edges = write_table(cli, "edges", EDGES, "dst");
    // The last rounds are too small for the cluster, so both kinds of round meet in one state.
    let script = format!(
        "SET cairnflow.cluster_min_rows = 300;
         WITH RECURSIVE cc(v, label) USING KEY (v, min(label)) AS (
             SELECT DISTINCT src, src FROM '{edges}'
             UNION
             SELECT e.dst, cc.label FROM cc JOIN '{edges}' e ON e.src = cc.v)
         SELECT * FROM cc ORDER BY v;
         WITH RECURSIVE far(v, hops) USING KEY (v) AS (
             SELECT DISTINCT src, 0 FROM '{edges}' WHERE src < 400
             UNION ALL
             SELECT e.dst, min(far.hops) + 1 FROM far JOIN '{edges}' e ON e.src = far.v
             LEFT JOIN recurring.far known ON known.v = e.dst WHERE known.v IS NULL GROUP BY e.dst)
         SELECT * FROM far ORDER BY v"
    );
    let rows = cluster.rows(&script);
    assert!(rows.len() > 2000 && rows == cli.rows(&script));
    assert!(cluster.scheduler.count("TaskExec: scratch scan") >= 4, "fewer than two rounds ran on the cluster");
    // Three tasks are those of roll calls.
    assert!(cluster.executors.iter().all(|executor| executor.count("Finished task") > 12));
}

#[test]
fn loops_on_a_shared_folder() {
    loops_give_the_same_answer(&Cli::new());
}

#[test]
fn loops_on_s3() {
    Cli::on_server("CAIRNFLOW_TEST_S3_URL").inspect(loops_give_the_same_answer);
}
