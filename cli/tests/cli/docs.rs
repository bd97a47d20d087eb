//! The SQL samples of the manual. Each page's run in order, as one script in an empty folder.

use crate::support::Cli;

/// Its samples name a database server, and `connectors/tests` runs their like.
const NEEDS_A_SERVER: &str = "postgres.md";

#[test]
fn every_sql_sample_runs() {
    let mut samples = 0;
    for page in std::fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/../docs")).unwrap() {
        let page = page.unwrap().path();
        if page.extension().is_some_and(|extension| extension == "md") && !page.ends_with(NEEDS_A_SERVER) {
            let text = std::fs::read_to_string(page).unwrap();
            let blocks: Vec<&str> =
                text.split("```sql\n").skip(1).map(|rest| rest.split("```").next().unwrap()).collect();
            samples += blocks.len();
            Cli::new().succeed(&["-c", &blocks.join(";\n")]);
        }
    }
    assert!(samples >= 8);
}
