//! Random loops against a plain version, which runs each step as a query of its own on stock DataFusion,
//! and folds the rows into a `BTreeMap`.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use datafusion::arrow::array::{ArrayRef, Int64Array};
use datafusion::common::Result;
use datafusion::prelude::{SessionConfig, SessionContext};
use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use super::{builder, cells, lines, register};

/// A key, a value, and how many steps it is from the first rows.
type Row = [Option<i64>; 3];

/// Each gives a `k` and a `v`, from the frontier `t`, the whole state and the edges `e`.
/// `key(…)` casts a vertex to the type of the state's key.
const STEPS: &[&str] = &[
    "e.dst AS k, t.v + e.w AS v FROM t JOIN e ON t.k = key(e.src)",
    "e.dst AS k, t.v - e.w AS v FROM e LEFT JOIN t ON t.k = key(e.src) AND t.v > e.w",
    "e.dst AS k, coalesce(e.w, t.v) AS v FROM t LEFT JOIN e ON (t.k IS NOT DISTINCT FROM key(e.src))",
    "e.dst AS k, t.v + e.w AS v FROM t JOIN e ON t.k = key(e.src) LEFT JOIN recurring.t r ON r.k = key(e.dst)
     WHERE r.v IS NULL OR t.v < r.v",
    "e.dst AS k, t.v + r.v AS v FROM t JOIN e ON t.k = key(e.src) JOIN recurring.t r ON r.k = key(e.dst) AND r.v > 2",
    "e.dst AS k, t.v AS v FROM t JOIN e ON t.k = key(e.src)
     WHERE NOT EXISTS (SELECT 1 FROM recurring.t r WHERE r.k = key(e.dst) AND r.v = t.v)",
    "e.dst AS k, t.v AS v FROM t JOIN e ON t.k = key(e.src)
     WHERE e.w = 1 OR EXISTS (SELECT 1 FROM recurring.t r WHERE r.k = key(e.dst))",
    "e.dst AS k, e.w AS v FROM e, (SELECT max(n) AS n FROM t) t WHERE key(e.src) IN (SELECT k FROM t)",
    "e.dst AS k, t.v + (SELECT count(*) FROM recurring.t) AS v FROM t JOIN e ON t.k = key(e.src)",
    "e.dst AS k, s.total AS v FROM t JOIN e ON t.k = key(e.src)
     JOIN (SELECT k, sum(v) AS total FROM recurring.t GROUP BY k) s ON s.k = key(e.dst)",
    "e.dst AS k, t.v AS v FROM t JOIN e ON t.k = key(e.src) WHERE e.w NOT IN (SELECT v FROM t WHERE v > 5)",
    "e.dst AS k, t.v AS v FROM t JOIN e ON t.k = key(e.src) WHERE key(e.dst) NOT IN (SELECT k FROM recurring.t)",
];
/// These run partly on DataFusion's operators, which need more memory than the spilling test has.
const FALLBACK_STEPS: &[&str] = &[
    "e.dst AS k, rank() OVER (PARTITION BY e.w ORDER BY t.v) AS v FROM t JOIN e ON t.k = key(e.src)",
    "e.dst AS k, coalesce(t.v, e.w) AS v FROM t FULL JOIN e ON t.k = key(e.src)",
    "e.dst AS k, b.v + e.w AS v FROM t JOIN e ON t.k = key(e.src), (SELECT v FROM recurring.t ORDER BY v LIMIT 2) b",
];
const DEPTH: i64 = 3;

#[derive(Clone, Copy, Debug)]
enum Fold {
    Last,
    Min,
    Max,
    Sum,
    Count,
}

#[derive(Debug)]
struct Case {
    step: &'static str,
    fold: Fold,
    is_union_all: bool,
    /// The type of the key, which the plain version leaves an integer.
    key_type: &'static str,
}

impl Case {
    fn random(step: &'static str, rng: &mut StdRng) -> Self {
        let fold = [Fold::Last, Fold::Min, Fold::Max, Fold::Sum, Fold::Count][rng.random_range(0..5)];
        let key_type = ["BIGINT", "INT", "DOUBLE", "VARCHAR"].choose(rng).copied().unwrap_or_default();
        Self { step, fold, is_union_all: rng.random(), key_type }
    }

    fn terms(&self, key_type: &str) -> [String; 2] {
        let cast = |step: String, end| step.replace(&format!("key({end})"), &format!("CAST({end} AS {key_type})"));
        let step = ["e.src", "e.dst"].into_iter().fold(format!("t.n + 1 AS n, {}", self.step), cast);
        ["src AS k, w AS v, 0 AS n FROM e WHERE dst % 3 = 0".to_owned(), step].map(|rows| {
            let rows = format!("(SELECT {rows}) s WHERE n <= {DEPTH}");
            match self.fold {
                // Which of a key's rows comes last is not defined, so each gets one.
                Fold::Last => format!("SELECT CAST(k AS {key_type}), sum(v), max(n) FROM {rows} GROUP BY k"),
                _ => format!("SELECT CAST(k AS {key_type}), CAST(v AS BIGINT), n FROM {rows}"),
            }
        })
    }

    fn sql(&self) -> String {
        let [anchor, step] = self.terms(self.key_type);
        let fold = if let Fold::Last = self.fold { String::new() } else { format!("{:?}(v),", self.fold) };
        let union = if self.is_union_all { "UNION ALL" } else { "UNION" };
        format!(
            "WITH RECURSIVE t(k, v, n) USING KEY (k, {fold} max(n)) AS ({anchor} {union} {step})
             SELECT CAST(k AS BIGINT), v, n FROM t"
        )
    }

    async fn expected(&self, edges: &[Row]) -> Result<Vec<String>> {
        let plain = SessionContext::new_with_config(SessionConfig::new().with_target_partitions(1));
        plain.sql("CREATE SCHEMA recurring").await?;
        register_rows(&plain, "e", ["src", "dst", "w"], edges)?;
        let ([mut query, step], mut state) = (self.terms("BIGINT"), BTreeMap::<Option<i64>, Row>::new());
        loop {
            let arriving = cells(plain.sql(&query).await?).await?;
            let arriving: Vec<Row> =
                arriving.iter().map(|row| [0, 1, 2].map(|column| row[column].parse().ok())).collect();
            let before: BTreeSet<_> = state.values().copied().collect();
            for &[key, value, depth] in &arriving {
                let [_, held, deepest] = state.entry(key).or_insert([key, None, None]);
                (*held, *deepest) = (self.fold.apply(*held, value), depth.max(*deepest));
            }
            let changed = state.values().copied().filter(|row| !before.contains(row)).collect();
            let frontier = if self.is_union_all { arriving } else { changed };
            if frontier.is_empty() {
                let text = |value: Option<i64>| value.map_or("NULL".to_owned(), |value| value.to_string());
                return Ok(state
                    .values()
                    .map(|row| row.map(text).join(" "))
                    .collect::<BTreeSet<_>>()
                    .into_iter()
                    .collect());
            }
            register_rows(&plain, "t", ["k", "v", "n"], &frontier)?;
            register_rows(&plain, "recurring.t", ["k", "v", "n"], &state.values().copied().collect::<Vec<_>>())?;
            query.clone_from(&step);
        }
    }
}

impl Fold {
    fn apply(self, held: Option<i64>, value: Option<i64>) -> Option<i64> {
        let known = held.into_iter().chain(value);
        match self {
            Self::Last => value,
            Self::Min => known.min(),
            Self::Max => known.max(),
            Self::Sum => known.reduce(|a, b| a + b),
            Self::Count => Some(held.unwrap_or(0) + i64::from(value.is_some())),
        }
    }
}

fn register_rows(context: &SessionContext, name: &str, columns: [&str; 3], rows: &[Row]) -> Result<()> {
    let column = |index: usize| Arc::new(rows.iter().map(|row| row[index]).collect::<Int64Array>()) as ArrayRef;
    register(context, name, columns.into_iter().zip([0, 1, 2].map(column)).collect())
}

fn random_edges(vertices: i64, count: usize, rng: &mut StdRng) -> Vec<Row> {
    let nulls = (3.0 / count as f64).min(0.1);
    (0..count)
        .map(|_| [vertices, vertices, 9].map(|bound| (!rng.random_bool(nulls)).then(|| rng.random_range(0..bound))))
        .collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn small_loops_agree() -> Result<()> {
    let session = builder().build()?;
    for (seed, step) in (0..30).zip(STEPS.iter().chain(FALLBACK_STEPS).cycle()) {
        let mut rng = StdRng::seed_from_u64(seed);
        let (case, edges) = (Case::random(step, &mut rng), random_edges(12, 30, &mut rng));
        register_rows(session.context(), "e", ["src", "dst", "w"], &edges)?;
        assert_eq!(lines(&session, &case.sql()).await?, case.expected(&edges).await?, "seed {seed}: {}", case.sql());
    }
    Ok(())
}

/// The limit is a fraction of the data, so every table has many partitions, and most are on disk.
#[tokio::test(flavor = "multi_thread")]
async fn loops_agree_in_parallel_and_past_the_memory_limit() -> Result<()> {
    let session = builder().memory_limit(500 << 10).build()?;
    for (seed, step) in (100..).zip(STEPS) {
        let mut rng = StdRng::seed_from_u64(seed);
        let (case, edges) = (Case::random(step, &mut rng), random_edges(5000, 9000, &mut rng));
        register_rows(session.context(), "e", ["src", "dst", "w"], &edges)?;
        assert!(lines(&session, &case.sql()).await? == case.expected(&edges).await?, "seed {seed}: {}", case.sql());
    }
    Ok(())
}

#[tokio::test(flavor = "multi_thread")]
async fn a_state_outgrows_its_inputs_and_the_memory_limit() -> Result<()> {
    let session = builder().memory_limit(1 << 20).build()?;
    let tree = "WITH RECURSIVE t(k, depth) USING KEY (k) AS (
                    SELECT 1, 0 UNION SELECT 2 * k + bit, depth + 1 FROM t, (VALUES (0), (1)) b(bit) WHERE depth < 15)
                SELECT count(*), sum(k) FROM t";
    assert_eq!(lines(&session, tree).await?, [format!("65535 {}", 65_535_i64 * 65_536 / 2)]);

    let analysis = lines(&session, &format!("EXPLAIN ANALYZE {tree}")).await?.concat();
    let of_loop = analysis.lines().find(|line| line.contains("LoopExec")).unwrap_or_default();
    assert!(of_loop.contains("spilled_bytes=") && !of_loop.contains("spilled_bytes=0.0 B"), "{analysis}");
    assert_eq!(session.context().runtime_env().memory_pool.reserved(), 0);
    Ok(())
}

/// Multiples of a Fibonacci number all land together under the hash that suits a run of integers.
#[tokio::test(flavor = "multi_thread")]
async fn keys_that_collide_stay_apart() -> Result<()> {
    let strided = "WITH RECURSIVE t(k, v) USING KEY (k, sum(v)) AS (
                       SELECT value * 2971215073, 1 FROM range(20000) UNION ALL SELECT k, 2 FROM t WHERE v = 1)
                   SELECT count(*), min(v), max(v) FROM t";
    assert_eq!(lines(&builder().build()?, strided).await?, ["20000 3 3"]);
    Ok(())
}
