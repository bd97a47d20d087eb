//! Arguments, formats and exit statuses.

use std::io::{BufRead, BufReader, Write};
use std::process::Stdio;

use crate::support::{Cli, Running};

#[test]
fn each_format_prints_lists_nulls_and_empty_results() {
    let cli = Cli::new();
    let script = "CREATE TABLE t AS SELECT 'é,x' AS name, [1, 2] AS list, NULL::INT AS n; SELECT * FROM t; SELECT n FROM t WHERE false";
    let table = "+------+--------+------+\n| name | list   | n    |\n+------+--------+------+\n| é,x  | [1, 2] | NULL |\n+------+--------+------+\n\
                 +---+\n| n |\n+---+\n+---+\n";
    for (format, expected) in [
        ("table", table),
        ("csv", "name,list,n\n\"é,x\",\"[1, 2]\",\nn\n"),
        ("json", "{\"name\":\"é,x\",\"list\":[1,2],\"n\":null}\n"),
    ] {
        assert_eq!(cli.succeed(&["--format", format, "-c", script]), (expected.to_owned(), String::new()));
    }
    assert!(!cli.folder.path().join(".cairnflow").exists());
}

#[test]
fn scripts_run_in_order_until_the_first_failure() {
    let cli = Cli::new();
    std::fs::write(cli.folder.path().join("a.sql"), "\u{feff}-- a comment\r\nSELECT $n AS b;\r\nSELECT nope; SELECT 4")
        .unwrap();
    let output = cli.output(&["--format", "csv", "-c", "SELECT 1 AS a", "-f", "a.sql", "-c", "SELECT 5", "-p", "n=2"]);
    assert_eq!((output.status.code(), output.stdout.as_slice()), (Some(1), &b"a\n1\nb\n2\n"[..]));
    assert!(String::from_utf8(output.stderr).unwrap().starts_with("error: No field named nope"));

    for (arguments, message) in [
        (["--memory-limit", "lots"], "512M"),
        (["--threads", "0"], "from 1"),
        (["-f", "absent.sql"], "absent.sql"),
        (["--store", "ftp://x"], "ftp"),
    ] {
        let output = cli.output(&arguments);
        assert!(
            !output.status.success() && String::from_utf8(output.stderr).unwrap().contains(message),
            "{arguments:?}"
        );
    }
}

#[test]
fn a_long_chain_of_operators_is_answered_or_refused_and_a_long_list_is_answered() {
    let cli = Cli::new();
    let run = |sql: String| {
        std::fs::write(cli.folder.path().join("long.sql"), sql).unwrap();
        let output = cli.output(&["--format", "csv", "-f", "long.sql"]);
        (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
    };
    assert_eq!(run(format!("SELECT {}1 AS n", "1 + ".repeat(990))), (Some(0), "n\n991\n".to_owned()));
    assert_eq!(run(format!("SELECT 7 IN ({}7) AS found", "-1, ".repeat(3000))), (Some(0), "found\ntrue\n".to_owned()));
    for link in [" + 1", " OR true", " UNION SELECT 1", "::INT", "[1]", " IS NULL"] {
        let (status, message) = run(format!("SELECT 1{}", link.repeat(50_000)));
        assert!(status == Some(1) && message.contains("more than 1000 operators"), "{link}: {message}");
    }
}

#[test]
fn a_pipe_is_answered_statement_by_statement_and_results_stream() {
    let cli = Cli::new();
    let mut running =
        Running(cli.command(&["--format", "csv"]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap());
    let (mut input, mut lines) =
        (running.0.stdin.take().unwrap(), BufReader::new(running.0.stdout.take().unwrap()).lines());
    writeln!(input, "SELECT 'a;\n' = ''\n AS same;").unwrap();
    assert_eq!(lines.nth(1).unwrap().unwrap(), "false");
    writeln!(input, "SELECT * FROM range(1000000000000);").unwrap();
    assert_eq!(lines.nth(3).unwrap().unwrap(), "2");
    drop(lines);
    assert_eq!(running.0.wait().unwrap().code(), Some(141));
}

#[test]
fn the_quickstart_recommends_each_fan_their_own_genre_and_emits_lineage() {
    let cli = Cli::new();
    let quickstart = concat!(env!("CARGO_MANIFEST_DIR"), "/../examples/quickstart.sql");
    let (rows, notices) =
        cli.succeed(&["--format", "csv", "--quiet", "--openlineage", "events.jsonl", "-f", quickstart]);
    let is_own_genre =
        |row: &str| row.split_once(',').is_some_and(|(fan, film)| fan.split(' ').next() == film.split(' ').next());
    assert!(rows.lines().skip(1).filter(|row| is_own_genre(row)).count() == 9 && notices.is_empty(), "{rows}{notices}");
    let events = std::fs::read_to_string(cli.folder.path().join("events.jsonl")).unwrap();
    assert!(events.contains("START") && events.contains("COMPLETE"), "{events}");
}
