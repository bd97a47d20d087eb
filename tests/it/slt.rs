//! Runs the sqllogictest files in `tests/slt`, each in a session of its own.

use std::path::Path;

use async_trait::async_trait;
use cairnflow::Session;
use datafusion::common::{DataFusionError, Result};
use sqllogictest::{AsyncDB, DBOutput, DefaultColumnType, Runner};

use crate::loops::{builder, cells};

struct Database(Session);

impl Database {
    /// A loop that wrongly never ends fails the test, and does not hang it.
    async fn open() -> Result<Self> {
        let session = builder().build()?;
        session.sql("SET cairnflow.max_iterations = 1000").await?;
        Ok(Self(session))
    }
}

#[async_trait]
impl AsyncDB for Database {
    type Error = DataFusionError;
    type ColumnType = DefaultColumnType;

    async fn run(&mut self, sql: &str) -> Result<DBOutput<DefaultColumnType>> {
        let frame = self.0.sql(sql).await?;
        let types = vec![DefaultColumnType::Any; frame.schema().fields().len()];
        Ok(DBOutput::Rows { types, rows: cells(frame).await? })
    }

    async fn shutdown(&mut self) {}
}

#[tokio::test(flavor = "multi_thread")]
async fn sqllogictest_files() -> Result<()> {
    let mut failures = Vec::new();
    for file in Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/slt").read_dir()? {
        let mut runner = Runner::new(Database::open);
        for record in sqllogictest::parse_file(file?.path()).unwrap() {
            failures.extend(runner.run_async(record).await.err().map(|error| error.display(false).to_string()));
        }
    }
    assert!(failures.is_empty(), "{}", failures.join("\n"));
    Ok(())
}
