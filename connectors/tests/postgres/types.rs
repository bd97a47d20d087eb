//! Every type is read exactly, and written back unchanged.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

use crate::support::{Db, assert_has};

/// A Postgres type, a value of it, the Arrow type, and the value as Arrow prints it.
#[rustfmt::skip]
const CASES: &[(&str, &str, &str, &str)] = &[
    ("bool", "t", "Boolean", "true"),
    ("int2", "-32768", "Int16", "-32768"),
    ("int4", "-2147483648", "Int32", "-2147483648"),
    ("int8", "9223372036854775807", "Int64", "9223372036854775807"),
    ("real", "0.1", "Float32", "0.1"),
    ("float8", "-Infinity", "Float64", "-inf"),
    ("numeric(12, 2)", "-10000.05", "Decimal128(12, 2)", "-10000.05"),
    ("numeric(40, 1)", "1e5", "Decimal256(40, 1)", "100000.0"),
    ("numeric", "2.5", "Decimal256(76, 30)", "2.500000000000000000000000000000"),
    ("numeric(90, 1)", "7", "Utf8", "7.0"),
    ("text", "naïve \\ 'ünï' 🦀", "Utf8", "naïve \\ 'ünï' 🦀"),
    ("varchar(5)", "ab ", "Utf8", "ab "),
    ("char(5)", "ab", "Utf8", "ab"),
    ("name", "n", "Utf8", "n"),
    ("bytea", "\\x00ff", "Binary", "00ff"),
    ("date", "1969-12-31", "Date32", "1969-12-31"),
    ("time", "23:59:59.999999", "Time64(µs)", "23:59:59.999999"),
    ("timestamp", "1999-12-31 23:59:59.000001", "Timestamp(µs)", "1999-12-31T23:59:59.000001"),
    ("timestamptz", "2024-01-01 00:00+05:30", "Timestamp(µs, \"UTC\")", "2023-12-31T18:30:00Z"),
    ("interval", "14 mons -3 days 1.5 s", "Interval(MonthDayNano)", "14 mons -3 days 1.500000000 secs"),
    ("uuid", "A0EEBC99-9C0B-4EF8-BB6D-6BB9BD380A11", "Utf8", "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"),
    ("json", "{\"b\":  1}", "Utf8", "{\"b\":  1}"),
    ("jsonb", "{\"b\":  1}", "Utf8", "{\"b\": 1}"),
    ("mood", "glad", "Utf8", "glad"),
    ("price", "1.5", "Decimal128(6, 2)", "1.50"),
    ("cidr", "10.0.0.0/8", "Utf8", "10.0.0.0/8"),
    ("bit(3)", "101", "Utf8", "101"),
    ("daterange", "[2020-01-02,2020-02-03)", "Utf8", "[2020-01-02,2020-02-03)"),
    ("pair", "(,)", "Utf8", "(,)"),
];

#[tokio::test]
async fn values_arrays_and_nulls_of_every_type_round_trip() {
    for db in Db::each("every_type").await {
        db.server(
            "CREATE TYPE mood AS ENUM ('sad', 'glad'); CREATE DOMAIN price AS numeric(6, 2);
             CREATE TYPE pair AS (a int, b text)",
        )
        .await;
        for (index, (pg_type, input, arrow_type, shown)) in CASES.iter().enumerate() {
            let (from, to) = (format!("from{index}"), format!("to{index}"));
            // Arrays of domains came with Postgres 11.
            let element = if *pg_type == "price" && db.is_greenplum { "numeric(6, 2)" } else { pg_type };
            db.server(&format!(
                "CREATE TABLE {from} (id int, v {pg_type}, a {element}[]);
                 CREATE TABLE {to} (LIKE {from});
                 INSERT INTO {from} VALUES (1, $${input}$$, ARRAY[NULL, $${input}$$]::{element}[]),
                     (2, NULL, NULL), (3, NULL, '{{}}')"
            ))
            .await;
            db.table(&from, "options '-c bytea_output=escape'").await;
            db.table(&to, "").await;
            let query = format!("SELECT arrow_typeof(v), v FROM {from} WHERE v IS NOT NULL");
            assert_eq!(db.rows(&query).await, [format!("{arrow_type}|{shown}")]);
            // The protocol does not tell the precision of an array of domains.
            if element != "price" {
                let lists = db.rows(&format!("SELECT a FROM {from}")).await;
                assert_eq!(lists, ["NULL", &format!("[NULL, {shown}]"), "[]"]);
            }

            let insert = format!("INSERT INTO {to} SELECT * FROM {from}");
            assert_eq!(db.rows(&insert).await, ["3"]);
            let dump = |table| format!("SELECT * FROM {table} ORDER BY id");
            assert_eq!(db.server(&dump(&to)).await, db.server(&dump(&from)).await);
        }
    }
}

#[tokio::test]
async fn random_decimals_keep_every_digit_in_both_directions() {
    let mut random = StdRng::seed_from_u64(7);
    let shapes = [(1, 0), (3, 3), (9, 1), (18, 6), (38, 0), (38, 37), (39, 4), (76, 0), (76, 75)];
    for db in Db::each("decimals").await {
        let mut digits = |most: usize| -> String {
            let length = if random.random() { most } else { random.random_range(0..=most) };
            let digit = |_| b"0000123456789999"[random.random_range(0..16)] as char;
            (0..length).map(digit).collect()
        };
        let columns = shapes.map(|(p, s)| format!("n{p}_{s} numeric({p}, {s})"));
        let rows: Vec<_> = (0..400)
            .map(|row| {
                let sign = ["", "-"][row % 2];
                let values = shapes.map(|(p, s)| format!("{sign}0{}.{}", digits(p - s), digits(s)));
                format!("({})", values.join(", "))
            })
            .collect();
        db.server(&format!(
            "CREATE TABLE given ({}); CREATE TABLE written (LIKE given); INSERT INTO given VALUES {}",
            columns.join(", "),
            rows.join(", ")
        ))
        .await;
        db.table("given", "").await;
        db.table("written", "").await;
        let mut expected = db.server("SELECT * FROM given").await;
        expected.sort();
        assert_eq!(db.rows("SELECT * FROM given").await, expected);

        db.rows("INSERT INTO written SELECT * FROM given").await;
        let mut written = db.server("SELECT * FROM written").await;
        written.sort();
        assert_eq!(written, expected);
    }
}

#[tokio::test]
async fn a_value_that_arrow_cannot_hold_is_an_error_with_a_way_out() {
    for db in Db::each("unrepresentable").await {
        for (pg_type, text) in [
            ("numeric", &*format!("0.{}1", "0".repeat(30))),
            ("numeric", &format!("1{}", "0".repeat(46))),
            ("time", "24:00:00"),
            ("timestamp", "294276-01-01 00:00:00"),
            ("interval", "3000000:00:00"),
            ("int[]", "[0:1]={1,2}"),
            ("date[]", "{infinity}"),
        ] {
            let query = format!("query 'SELECT $${text}$$::{pg_type} AS v'");
            db.rows(&db.create("t", &query)).await;
            assert_has(&db.error("SELECT * FROM t").await, &[r#"column "v""#, "text_columns"]);
            db.rows(&db.create("t", &format!("{query}, text_columns 'v'"))).await;
            assert_eq!(db.rows("SELECT * FROM t").await, [text]);
        }
    }
}
