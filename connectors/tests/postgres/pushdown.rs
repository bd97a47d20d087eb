//! A query finds the same rows on the server as DataFusion does in a copy of the table.

use std::collections::BTreeSet;

use rand::rngs::StdRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

use crate::support::{Db, assert_has};

struct Column {
    name: &'static str,
    pg_type: &'static str,
    /// As Postgres reads them, separated by `;`. Each column also has NULLs.
    values: &'static str,
    /// In DataFusion's SQL, separated by `;`.
    operands: &'static str,
}

const fn column(name: &'static str, pg_type: &'static str, values: &'static str, operands: &'static str) -> Column {
    Column { name, pg_type, values, operands }
}

const INTEGERS: &str = "0;-1;7;2.5;-2147483648;3000000000;9007199254740993;small;big;m;price;x";
const FLOATS: &str = "0;-0.0;0.1;CAST(0.1 AS REAL);1;1e300;'NaN'::double;'-inf'::double;x;y;n";
const TEXTS: &str = r"'';'a';'B';'a ';'é';'it''s\';'glad';word;padded";
const MOMENTS: &str = "'2024-03-10T02:30:00Z';'2024-03-10 02:30:00.000001';\
    '2024-03-09T21:30:00-05:00';TIMESTAMP '1969-12-31 23:59:59';DATE '2024-03-10';day;local;zoned";
const TIMESTAMPS: &str = "2024-03-10 02:30+00;2024-03-10 02:30:00.000001+00;2024-03-10 00:00+00;\
    1969-12-31 23:59:59+00";

#[rustfmt::skip]
const COLUMNS: &[Column] = &[
    column("n", "int4", "0;-1;1;7;256;16777217;-2147483648;2147483647", INTEGERS),
    column("m", "int4", "0;-1;7;65536;-2147483648;2147483647", INTEGERS),
    column("small", "int2", "0;-1;7;-32768", INTEGERS),
    column("big", "int8", "0;7;9007199254740992;9007199254740993;-9223372036854775808", INTEGERS),
    column("x", "real", "0;-0;0.1;1;16777216;NaN;-NaN;Infinity;-Infinity", FLOATS),
    column("y", "float8", "0;-0;0.1;1e300;NaN;-NaN;-Infinity", FLOATS),
    column("flag", "bool", "t;f", "true;false;(n > 0)"),
    column("day", "date", "2024-03-10;2024-03-09;1969-12-31", "'2024-03-10';DATE '1970-01-01';local"),
    column("clock", "time", "00:00;12:00:00.5;23:59:59", "TIME '12:00:00.5';'00:00:00'"),
    column("local", "timestamp", TIMESTAMPS, MOMENTS),
    column("zoned", "timestamptz", TIMESTAMPS, MOMENTS),
    column("span", "interval", "1 mon;30 days;720:00", "INTERVAL '1 month';INTERVAL '30 days'"),
    column("code", "uuid", "00000000000000000000000000000000;a0eebc999c0b4ef8bb6d6bb9bd380a11",
        "'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11';'A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11';'5'"),
    column("price", "numeric(8, 2)", "0;-0.01;2.5;7;0.1;999999.99", "0;7;2.5;0.1;CAST(-0.005 AS DECIMAL(4, 3));n;bare"),
    column("word", "words", r";a;A;B;b;a ;é;z;it's\;a%;a_c;🦀", TEXTS),
    // Only the columns above can be packed.
    column("bare", "numeric", "0;7.000;2.5;-1e-20;1e20", "0;7;CAST(2.5 AS DECIMAL(4, 3));price"),
    column("padded", "char(4)", ";a;B;é", TEXTS),
    column("mood", "mood", "sad;glad", TEXTS),
    column("blob", "bytea", r"\x;\x00;\x7f;\xff00", "X'00';X'80';X''"),
];
const PACKABLE: usize = 15;
const PATTERNS: &[&str] = &["a%", "%", "_", r"a\%", r"a\_c", r"%\\", "%'%", "A%", "%a_", ""];

fn pick<'a>(random: &mut StdRng, list: &'a str) -> &'a str {
    list.split(';').collect::<Vec<_>>().choose(random).unwrap()
}

fn filter(random: &mut StdRng, depth: u32) -> String {
    if depth > 0 && random.random_bool(0.6) {
        let (left, right) = (filter(random, depth - 1), filter(random, depth - 1));
        return match random.random_range(0..6) {
            0 => format!("NOT ({left})"),
            1 => format!("({left}) IS {}", pick(random, "TRUE;NOT TRUE;FALSE;UNKNOWN")),
            2 => format!("({left}) AND ({right})"),
            _ => format!("({left}) OR ({right})"),
        };
    }
    let Column { name, operands, .. } = COLUMNS.choose(random).unwrap();
    let not = pick(random, ";NOT");
    let [a, b, c, d] = [(); 4].map(|()| pick(random, operands));
    match random.random_range(0..10) {
        0 => format!("{name} IS {not} NULL"),
        1 => format!("{name} {not} IN ({a}, {b}, {c}, {d}{})", pick(random, ";;, NULL")),
        2 => format!("{name} {not} BETWEEN {a} AND {b}"),
        3 => format!("{name} IS {not} DISTINCT FROM {a}"),
        4 => {
            let (text, like) = (pick(random, "word;padded;mood;code"), pick(random, "LIKE;LIKE;ILIKE"));
            let pattern = PATTERNS.choose(random).unwrap().replace('\'', "''");
            format!("{text} {not} {like} '{pattern}'")
        }
        _ => format!("{name} {} {a}", pick(random, "=;<>;<;<=;>;>=")),
    }
}

async fn fill(db: &Db, random: &mut StdRng) {
    let collation = if db.is_greenplum { "" } else { r#"COLLATE "en-x-icu""# };
    let columns: Vec<_> = COLUMNS.iter().map(|c| format!(r#""{}" {}"#, c.name, c.pg_type)).collect();
    let rows: Vec<_> = (0..300)
        .map(|id| {
            let values = COLUMNS.iter().map(|column| match random.random_bool(0.15) {
                true => "NULL".to_owned(),
                false => format!("$${}$$", pick(random, column.values)),
            });
            format!("({id}, {})", values.collect::<Vec<_>>().join(", "))
        })
        .collect();
    db.server(&format!(
        "CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE DOMAIN words AS text {collation};
         CREATE TABLE t (id int8, {}) WITH (fillfactor = 10);
         INSERT INTO t VALUES {}; CREATE VIEW v AS SELECT * FROM t",
        columns.join(", "),
        rows.join(", ")
    ))
    .await;
}

#[tokio::test(flavor = "multi_thread")]
async fn random_queries_agree_under_every_split_and_wire_format() {
    let variable = |name, default| std::env::var(name).map_or(default, |n| n.parse().unwrap());
    let cases = variable("CAIRNFLOW_TEST_CASES", 320);
    for db in Db::each("random_queries").await {
        let mut random = StdRng::seed_from_u64(variable("CAIRNFLOW_TEST_SEED", 1));
        fill(&db, &mut random).await;
        let tables = [
            ("whole", "t", "partitions 1"),
            ("parts", "t", "partitions 2"),
            ("many_parts", "t", "partitions 9"),
            ("parts_alone", "t", "partitions 3, max_connections 1"),
            ("by_int", "t", "partition_column 'n', partitions 6"),
            ("by_decimal", "t", "partition_column 'price', partitions 4"),
            ("by_date", "v", "partition_column 'day', partitions 3"),
            ("by_timestamp", "t", "partition_column 'zoned', partitions 5"),
        ];
        for (name, dbtable, options) in tables {
            db.table_as(name, dbtable, options).await;
        }
        db.rows("CREATE TABLE copied AS SELECT * FROM whole").await;
        let integers = |table| format!("SELECT id, n, m, small, big FROM {table}");
        let mut from_server = db.server(&integers("t")).await;
        from_server.sort();
        assert_eq!(db.rows(&integers("parts")).await, from_server);

        let (mut compared, mut pushed, mut ways) = (0, 0, BTreeSet::new());
        for (table, ..) in tables.iter().cycle().take(cases as usize) {
            let pool = if random.random_bool(0.7) { &COLUMNS[..PACKABLE] } else { COLUMNS };
            let list: Vec<_> = pool.choose_multiple(&mut random, 4).map(|c| c.name).collect();
            let list = match random.random_range(0..10) {
                0 => "count(*)".to_owned(),
                1 => "*".to_owned(),
                _ => format!("id, {}", list.join(", ")),
            };
            let filter = filter(&mut random, 2);
            let query = |table| format!("SELECT {list} FROM {table} WHERE {filter}");
            // DataFusion rejects some mixtures of types.
            let Ok(expected) = db.try_rows(&query("copied")).await else {
                continue;
            };
            let (rows, plan) = db.rows_and_plan(&query(table)).await;
            assert!(rows == expected, "{}\n{plan}", query(table));
            compared += 1;
            pushed += u64::from(!plan.contains("FilterExec"));
            let labels = ["wire=rows", "wire=packed", "wire=count", "split=one stream"];
            let splits = ["split=page ranges", "split=key ranges", "split=segments"];
            ways.extend(labels.into_iter().chain(splits).filter(|way| plan.contains(way)));
        }
        assert!(compared > cases * 3 / 4 && pushed > compared / 2, "{compared} {pushed}");
        assert_eq!(ways.len(), if db.is_greenplum { 5 } else { 6 }, "{ways:?}");
    }
}

#[tokio::test]
async fn columns_filters_limits_and_counts_reach_the_server() {
    for db in Db::each("pushed").await {
        db.server("CREATE TABLE t AS SELECT n AS a, n::text AS b FROM generate_series(1, 20000) n").await;
        db.table("t", "partition_column 'a', partitions 8").await;
        let query = "SELECT b FROM t WHERE a > 5 LIMIT 1";
        let sent = r#"SELECT "b" FROM "pushed"."t" WHERE ("a" > 5) LIMIT 1"#;
        assert_eq!(db.pieces(query).await, [sent]);
        assert_eq!(db.rows(query).await.len(), 1);
        assert_eq!(db.rows("SELECT a FROM t LIMIT 7 OFFSET 19995").await.len(), 5);

        // A filter that stays with DataFusion must come before the limit.
        let query = "SELECT a FROM t WHERE reverse(b) = '99991' LIMIT 1";
        assert_eq!(db.rows(query).await, ["19999"]);

        let (rows, plan) = db.rows_and_plan("SELECT count(*) FROM t WHERE a > 5").await;
        assert_eq!(rows, ["19995"]);
        assert_has(&plan, &["SELECT count(*)", "streams=1"]);
        assert_eq!(db.rows("SELECT count(*) FROM t WHERE a < 0").await, ["0"]);
        assert_eq!(db.rows("SELECT count(*) FROM (SELECT * FROM t LIMIT 9)").await, ["9"]);
    }
}

#[tokio::test]
async fn equality_stays_bytewise_under_a_collation_that_ignores_case() {
    let Some(db) = Db::postgres("loose").await else { return };
    db.server(
        "CREATE COLLATION loose (provider = icu, locale = 'und-u-ks-level2', deterministic = false);
         CREATE TABLE t (word text COLLATE loose); INSERT INTO t VALUES ('a'), ('A')",
    )
    .await;
    db.table("t", "").await;
    for filter in ["word = 'a'", "word IN ('a', 'b', 'c', 'd')", "word LIKE 'a%'", "word <> 'A'"] {
        assert_eq!(db.rows(&format!("SELECT * FROM t WHERE {filter}")).await, ["a"]);
    }
    db.server("DROP SCHEMA loose CASCADE").await;
}

#[tokio::test]
async fn a_database_in_another_encoding_compares_as_utf8() {
    let Some(mut db) = Db::postgres("encoded").await else { return };
    db.server("DROP DATABASE IF EXISTS encoded WITH (FORCE)").await;
    db.server("CREATE DATABASE encoded ENCODING 'WIN1252' LOCALE 'C' TEMPLATE template0").await;
    db.url += "?dbname=encoded";
    db.rows(&db.create("t", "query 'SELECT unnest(ARRAY[$$€$$, $$é$$]) AS word'")).await;
    assert_eq!(db.rows("SELECT * FROM t WHERE word > 'é'").await, ["€"]);
    assert_eq!(db.rows("SELECT * FROM t WHERE word <> '🦀'").await, ["é", "€"]);
}
