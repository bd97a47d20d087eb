//! Ratings files as people save them.

use serde_json::json;

use crate::support::{Db, create, stars};

fn clean() -> String {
    stars(1)
        .iter()
        .fold("user,item,rating\n".to_owned(), |text, (user, item, stars)| text + &format!("{user},{item},{stars}\n"))
}

async fn train_on(db: &Db, name: &str, text: &str) -> datafusion::common::Result<()> {
    std::fs::write(db.path(name), text).unwrap();
    db.try_run(&create("m", "max_iterations = 2", &format!("SELECT * FROM '{{dir}}/{name}'"))).await.map(drop)
}

#[tokio::test]
async fn the_usual_variations_give_the_same_model() {
    let (db, clean) = (Db::new(), clean());
    train_on(&db, "clean.csv", &clean).await.unwrap();
    let expected = db.factors("m").await;
    let header = |header: &str| clean.replacen("user,item,rating", header, 1);
    let variants = [
        ("crlf.csv", clean.replace('\n', "\r\n")),
        ("bom.csv", format!("\u{feff}{clean}")),
        ("quoted.csv", header(r#""user","item","rating""#)),
        ("spaced.csv", header(" user, item , rating")),
        ("UPPER.CSV", header("USER,Item,Rating")),
        ("blank.csv", clean.replacen("\n1,", "\n\n,,\n1,", 1) + "\n,,\n"),
        ("padded.csv", clean.replace(',', ", ")),
        ("tabs.tsv", clean.replace(',', "\t")),
    ];
    for (name, text) in variants {
        train_on(&db, name, &text).await.unwrap_or_else(|error| panic!("{name}: {error}"));
        assert!(db.factors("m").await == expected, "{name}");
    }
    db.run("COPY (SELECT * FROM '{dir}/clean.csv') TO '{dir}/packed.csv.gz' STORED AS CSV OPTIONS ('format.compression' 'gzip')").await;
    db.run(&create("m", "max_iterations = 2", "SELECT * FROM '{dir}/packed.csv.gz'")).await;
    assert!(db.factors("m").await == expected);
}

#[tokio::test]
async fn another_separator_is_an_error_whose_advice_works() {
    let db = Db::new();
    for (separator, literal) in [(";", "';'"), ("\t", r"E'\t'")] {
        let error = train_on(&db, "other.csv", &clean().replace(',', separator)).await.unwrap_err().to_string();
        let advice = format!("OPTIONS ('format.delimiter' {literal})");
        assert!(error.contains(&advice), "{error}");
        db.run(&format!(
            "CREATE OR REPLACE EXTERNAL TABLE ratings STORED AS CSV LOCATION '{{dir}}/other.csv' {advice}"
        ))
        .await;
        db.train("max_iterations = 1").await;
    }
    db.assert_fails("SELECT * FROM '{dir}/absent.csv'", &["there is no file at", "absent.csv"]).await;
    assert!(train_on(&db, "empty.csv", "user,item,rating\n").await.unwrap_err().to_string().contains("no rows"));
}

#[tokio::test]
async fn ids_that_differ_as_text_never_merge() {
    let db = Db::new();
    train_on(&db, "early.csv", "user,item,rating\n7,1,5\n007,1,1\n7,2,03\n").await.unwrap();
    assert_eq!(db.value("SELECT array_agg(id) FROM ML.USER_FACTORS(MODEL m)").await, json!(["007", "7"]));
    assert_eq!(db.value("SELECT array_agg(id) FROM ML.ITEM_FACTORS(MODEL m)").await, json!([1, 2]));

    for late in ["007", "+7", "7.0"] {
        let text = format!("user,item,rating\n{}{late},1,1\n", "7,1,5\n".repeat(20_000));
        let error = train_on(&db, "late.csv", &text).await.unwrap_err().to_string();
        assert!(error.contains(&format!("column 'user' began with integers and goes on with '{late}'")), "{error}");
    }
    db.assert_fails(
        "CREATE EXTERNAL TABLE t STORED AS CSV LOCATION '{dir}/late.csv'; CREATE TABLE u AS SELECT * FROM t",
        &["'7.0'"],
    )
    .await;
    db.run(
        "CREATE EXTERNAL TABLE ratings (user VARCHAR, item INT, rating REAL) STORED AS CSV LOCATION '{dir}/late.csv'",
    )
    .await;
    db.train("max_iterations = 1").await;
    db.assert_noticed("2 users");
}

#[tokio::test]
async fn a_folder_of_csv_files_takes_inserts_and_shows_new_files() {
    let db = Db::new();
    db.run(
        "COPY (SELECT 1 AS n) TO '{dir}/t/' STORED AS CSV; CREATE EXTERNAL TABLE t STORED AS CSV LOCATION '{dir}/t/'",
    )
    .await;
    assert_eq!(db.value("INSERT INTO t VALUES (2); SELECT sum(n) FROM t").await, 3);
    std::fs::write(db.path("t/more.csv"), "n\n4\n").unwrap();
    std::fs::write(db.path("t/_SUCCESS"), "").unwrap();
    assert_eq!(db.value("SELECT sum(n) FROM '{dir}/t'").await, 7);
}
