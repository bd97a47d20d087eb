//! The samples of the README and the manual. Each page's run in order, in an empty folder.

use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::{Cli, psql, server};

const SAMPLE_DATABASE: &str = "postgresql://reader@db/shop";

fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

/// Each page that has samples in this language, by its path from the root, and those samples.
fn samples(language: &str) -> Vec<(String, Vec<String>)> {
    let manual = std::fs::read_dir(root().join("docs")).unwrap();
    let pages = manual.map(|page| format!("docs/{}", page.unwrap().file_name().display())).chain(["README.md".into()]);
    let blocks = |page: String| {
        let (text, fence) = (std::fs::read_to_string(root().join(&page)).unwrap(), format!("```{language}\n"));
        (page, text.split(&fence).skip(1).map(|rest| rest.split("```").next().unwrap().to_owned()).collect::<Vec<_>>())
    };
    let found: Vec<_> = pages.map(blocks).filter(|(_, blocks)| !blocks.is_empty()).collect();
    assert!(!found.is_empty());
    found
}

#[test]
fn every_sql_sample_runs() {
    for (_, blocks) in samples("sql") {
        let mut script = blocks.join(";\n");
        if script.contains(SAMPLE_DATABASE) {
            let Some(url) = server("CAIRNFLOW_TEST_POSTGRES_URL") else { continue };
            let shop = format!("{}/shop", url.rsplit_once('/').unwrap().0);
            psql(&url, "DROP DATABASE IF EXISTS shop");
            psql(&url, "CREATE DATABASE shop");
            psql(&shop, "CREATE TABLE ratings AS SELECT 1 AS user_id, 2 AS item_id, 3 AS rating");
            script = script.replace(SAMPLE_DATABASE, &shop);
        }
        Cli::new().succeed(&["-c", &script]);
    }
}

#[test]
fn every_shell_sample_on_a_local_file_runs() {
    let programs = Path::new(env!("CARGO_BIN_EXE_cairnflow")).parent().unwrap();
    let path = format!("{}:{}", programs.display(), std::env::var("PATH").unwrap());
    let mut count = 0;
    for (page, blocks) in samples("sh") {
        let cli = Cli::new();
        cli.rows(
            r#"COPY (SELECT n % 9 AS user, n % 7 AS item, n % 9 AS "userId", n % 7 AS "movieId", n % 5 AS rating
                     FROM range(40) t(n)) TO 'ratings.csv'"#,
        );
        for block in blocks.iter().filter(|block| block.starts_with("cairnflow -") && !block.contains("://")) {
            let mut shell = Command::new("sh");
            shell.args(["-ec", block]).current_dir(&cli.folder).env_clear().env("PATH", &path);
            let output = shell.output().unwrap();
            assert!(output.status.success(), "{page}: {}", String::from_utf8_lossy(&output.stderr));
            count += 1;
        }
    }
    assert!(count >= 2);
}

#[test]
fn every_rust_sample_is_a_doctest() {
    let library = std::fs::read_to_string(root().join("src/lib.rs")).unwrap();
    for (page, _) in samples("rust") {
        assert!(library.contains(&format!("include_str!(\"../{page}\")")), "{page}");
    }
}
