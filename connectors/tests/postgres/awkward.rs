//! The tables of `awkward.sql` give the results that its comments state.

use crate::support::{Db, assert_has};

#[tokio::test]
async fn every_table_gives_its_stated_result() {
    for db in Db::each("awkward").await {
        let mut script = include_str!("awkward.sql").to_owned();
        if db.is_greenplum {
            script = (script.replace(r#"COLLATE "en-x-icu""#, ""))
                .replace("numeric(4, -2)", "numeric(6, 0)")
                .replace("gen_random_uuid()", "md5('')::uuid");
        }
        db.server(&script).await;
        keys(&db).await;
        numbers(&db).await;
        special_values(&db).await;
        times(&db).await;
        comparisons(&db).await;
        odd_names(&db).await;
        for options in ["", "partitions 3", "partition_column 'k'"] {
            db.table("parent", options).await;
            assert_eq!(db.rows("SELECT * FROM parent").await, ["1", "2", "3"]);
        }
    }
}

async fn keys(db: &Db) {
    let (min, max) = (i64::MIN.to_string(), i64::MAX.to_string());
    for count in [1, 2, 3, 7, 1000] {
        let options = format!("partition_column 'k', partitions {count}");
        db.table("extreme_keys", &options).await;
        let rows = db.rows("SELECT k FROM extreme_keys").await;
        assert_eq!(rows, [&min, "0", "0", "1", &max, "NULL", "NULL"]);
    }

    db.table("skewed", "partitionColumn 'k', numPartitions 8").await;
    let rows = db.rows("SELECT count(k), sum(k) FROM skewed").await;
    assert_eq!(rows, ["100001|4005000050000"]);
    for piece in db.pieces("SELECT k FROM skewed").await {
        let is_small = format!("SELECT count(*) <= 25000 FROM ({piece}) AS piece");
        assert_eq!(db.server(&is_small).await, ["t"], "{piece}");
    }
}

async fn numbers(db: &Db) {
    db.table("numbers", "").await;
    let expected = [
        format!("0.{:0<30}|-1|NULL|NULL", "0000000007"),
        format!("31.{:0<30}|1{:0<44}|0.000043000|1200", "", ""),
        format!("8.{:0<30}|1000000000|0.000000000|-300", "125"),
    ];
    assert_eq!(db.rows("SELECT * FROM numbers").await, expected);
}

async fn special_values(db: &Db) {
    db.table("special", "").await;
    for column in ["n", "at", "day", "grid"] {
        let error = db.error(&format!(r#"SELECT "{column}" FROM special"#)).await;
        assert_has(&error, &[&format!(r#"column "{column}""#), "text_columns"]);
    }
    db.table("special", r#"text_columns 'n, "at", day, grid'"#).await;
    let rows = db.rows("SELECT * FROM special").await;
    assert_eq!(rows, ["NaN|infinity|-infinity|{{1,2},{3,4}}"]);
}

async fn times(db: &Db) {
    db.table("times", "options '-c TimeZone=Asia/Kathmandu'").await;
    // Arrow has a year 0, so its year -43 is 44 BC.
    let expected = ["0001-01-01T00:00:00Z|-0043-03-15", "2024-03-10T02:30:00Z|0044-03-15"];
    assert_eq!(db.rows("SELECT * FROM times").await, expected);
    let found = db.rows("SELECT * FROM times WHERE times.at = '2024-03-10T02:30:00Z'").await;
    assert_eq!(found, [expected[1]]);
    let found = db.rows("SELECT * FROM times WHERE day = CAST(-735160 AS DATE)").await;
    assert_eq!(found, [expected[0]]);
}

async fn comparisons(db: &Db) {
    db.table("compare", "").await;
    db.rows("CREATE TABLE copied AS SELECT * FROM compare").await;
    for (filter, expected) in [
        ("word < 'a'", &["/v1/cart", "Zebra"][..]),
        ("word LIKE '/v1/%'", &["/v1/cart"]),
        (r"word = 'o''clock\'", &[r"o'clock\"]),
        ("padded = 'AIR'", &["Zebra"]),
        ("padded = 'AIR '", &[]),
        ("x > 1", &["Zebra", "apple"]),
        ("x = 0", &[r"o'clock\"]),
    ] {
        let query = |table| format!("SELECT word FROM {table} WHERE {filter}");
        assert_eq!(db.rows(&query("compare")).await, expected, "{filter}");
        assert_eq!(db.rows(&query("copied")).await, expected, "{filter}");
        assert!(!db.plan(&query("compare")).await.contains("FilterExec"), "{filter}");
    }
}

async fn odd_names(db: &Db) {
    let row = db.server(r#"SELECT "User Id", acl FROM "Odd ""Names""""#).await;
    let (uuid, acl) = row[0].split_once('|').unwrap();
    let expected = format!(r#"{uuid}|small|[large, small]|4|[]|{{"a": [1]}}|{acl}"#);
    for spelling in [r#"Odd "Names""#, r#""Odd ""Names""""#] {
        db.table_as("odd", spelling, "").await;
        let filter = format!(r#""select" > 'large' AND s = 4 AND "User Id" = '{uuid}'"#);
        let rows = db.rows(&format!("SELECT * FROM odd WHERE {filter}")).await;
        assert_eq!(rows, [expected.as_str()]);
    }
    assert_eq!(db.rows("SELECT arrow_typeof(s) FROM odd").await, ["Int16"]);
}
