//! A schema for each test, with a DataFusion session and a direct connection to it.

use std::env;
use std::io::{Write, stderr};
use std::time::Duration;

use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::util::display::{ArrayFormatter, FormatOptions};
use datafusion::common::Result;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::{collect, displayable};
use datafusion::prelude::{SessionConfig, SessionContext};
use futures::TryStreamExt;
use tokio_postgres::{Client, NoTls, SimpleQueryMessage};

/// The value of a variable that a test needs. Without it the test is skipped, but never in CI.
pub(crate) fn required(variable: &str) -> Option<String> {
    let value = env::var(variable).ok();
    if value.is_none() {
        assert!(env::var("CI").as_deref() != Ok("true"), "{variable} is unset");
        let thread = std::thread::current();
        let test = thread.name().unwrap_or("a Postgres test");
        // Not `eprintln`, which the harness hides for tests that pass.
        let notice = format!("skipped {test}: {variable} is unset\n");
        stderr().write_all(notice.as_bytes()).unwrap();
    }
    value
}

pub(crate) fn session(context: SessionContext) -> SessionContext {
    cairnflow_connectors::register(&mut context.state_ref().write());
    context
}

pub(crate) fn config() -> SessionConfig {
    let config = SessionConfig::new().with_target_partitions(4);
    config.with_information_schema(true)
}

pub(crate) struct Db {
    pub(crate) url: String,
    pub(crate) is_greenplum: bool,
    /// Also the application name of the connections under test.
    pub(crate) schema: &'static str,
    pub(crate) context: SessionContext,
    client: Client,
}

impl Db {
    /// Postgres, and Greenplum if there is one.
    pub(crate) async fn each(schema: &'static str) -> Vec<Self> {
        let mut servers = Vec::from_iter(Self::postgres(schema).await);
        servers.extend(Self::greenplum(schema).await);
        servers
    }

    pub(crate) async fn postgres(schema: &'static str) -> Option<Self> {
        Some(Self::new(required("CAIRNFLOW_TEST_POSTGRES_URL")?, false, schema).await)
    }

    pub(crate) async fn greenplum(schema: &'static str) -> Option<Self> {
        Some(Self::new(env::var("CAIRNFLOW_TEST_GREENPLUM_URL").ok()?, true, schema).await)
    }

    async fn new(url: String, is_greenplum: bool, schema: &'static str) -> Self {
        println!("on {}", cairnflow_connectors::redact(&url));
        let db = Self {
            client: connect(&url, schema).await,
            context: session(SessionContext::new_with_config(config())),
            url,
            is_greenplum,
            schema,
        };
        let reset = format!("DROP SCHEMA IF EXISTS {schema} CASCADE; CREATE SCHEMA {schema}");
        db.server(&reset).await;
        db
    }

    /// Another direct connection.
    pub(crate) async fn client(&self) -> Client {
        connect(&self.url, self.schema).await
    }

    /// Runs SQL on the server. Rows come back as `a|b`.
    pub(crate) async fn server(&self, sql: &str) -> Vec<String> {
        let messages = self.client.simple_query(sql).await;
        let messages = messages.unwrap_or_else(|error| panic!("{sql}: {error:?}"));
        let rows = messages.iter().filter_map(|message| match message {
            SimpleQueryMessage::Row(row) => {
                let values = (0..row.len()).map(|index| row.get(index).unwrap_or("NULL"));
                Some(values.collect::<Vec<_>>().join("|"))
            }
            _ => None,
        });
        rows.collect()
    }

    /// Makes a role that may log in with this password and use the test's schema.
    pub(crate) async fn role(&self, name: &str, password: &str) {
        let schema = self.schema;
        self.server(&format!(
            "DROP ROLE IF EXISTS {name}; CREATE ROLE {name} LOGIN PASSWORD $${password}$$;
             GRANT USAGE ON SCHEMA {schema} TO {name}"
        ))
        .await;
    }

    /// Registers a table of the test's schema under its own name.
    pub(crate) async fn table(&self, name: &str, options: &str) {
        self.table_as(name, name, options).await;
    }

    pub(crate) async fn table_as(&self, name: &str, dbtable: &str, options: &str) {
        let (schema, comma) = (self.schema, if options.is_empty() { "" } else { "," });
        let options = format!("dbschema '{schema}', dbtable '{dbtable}'{comma} {options}");
        self.rows(&self.create(name, &options)).await;
    }

    pub(crate) fn create(&self, name: &str, options: &str) -> String {
        let kind = if self.is_greenplum { "GREENPLUM" } else { "POSTGRES" };
        format!(
            "CREATE OR REPLACE EXTERNAL TABLE {name} STORED AS {kind} LOCATION '{}'
             OPTIONS (application_name '{}', {options})",
            self.url, self.schema
        )
    }

    /// Runs SQL in DataFusion. Rows come back sorted, as `a|b`.
    pub(crate) async fn try_rows(&self, sql: &str) -> Result<Vec<String>> {
        Ok(lines(&self.context.sql(sql).await?.collect().await?))
    }

    pub(crate) async fn rows(&self, sql: &str) -> Vec<String> {
        let rows = self.try_rows(sql).await;
        rows.unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    pub(crate) async fn error(&self, sql: &str) -> String {
        self.try_rows(sql).await.expect_err(sql).to_string()
    }

    pub(crate) async fn stream(&self, sql: &str) -> SendableRecordBatchStream {
        let frame = self.context.sql(sql).await.unwrap();
        frame.execute_stream().await.unwrap()
    }

    /// The physical plan, with the SQL of every piece.
    pub(crate) async fn plan(&self, sql: &str) -> String {
        let frame = self.context.sql(sql).await.unwrap();
        let plan = frame.create_physical_plan().await.unwrap();
        displayable(plan.as_ref()).indent(true).to_string()
    }

    pub(crate) async fn rows_and_plan(&self, sql: &str) -> (Vec<String>, String) {
        let run = async {
            let plan = self.context.sql(sql).await?.create_physical_plan().await?;
            let shown = displayable(plan.as_ref()).indent(false).to_string();
            Result::<_>::Ok((lines(&collect(plan, self.context.task_ctx()).await?), shown))
        };
        run.await.unwrap_or_else(|error| panic!("{sql}: {error}"))
    }

    /// The queries that a plan's scan would send.
    pub(crate) async fn pieces(&self, sql: &str) -> Vec<String> {
        let plan = self.plan(sql).await;
        let pieces = plan.split("sql=COPY (").skip(1);
        let select = |piece: &str| piece.split_once(") TO STDOUT").unwrap().0.to_owned();
        pieces.map(select).collect()
    }

    /// A `FROM` clause for the connections under test.
    pub(crate) fn backends(&self) -> String {
        format!("FROM pg_stat_activity WHERE application_name = '{}'", self.schema)
    }

    /// Waits until a query on the server gives true.
    pub(crate) async fn until(&self, sql: &str) {
        for _ in 0..6000 {
            if self.server(sql).await == ["t"] {
                return;
            }
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        panic!("never true: {sql}");
    }
}

async fn connect(url: &str, schema: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    let path = format!("SET search_path = {schema}");
    client.batch_execute(&path).await.unwrap();
    client
}

pub(crate) fn lines(batches: &[RecordBatch]) -> Vec<String> {
    let options = FormatOptions::default().with_null("NULL");
    let mut lines = Vec::new();
    for batch in batches {
        let columns = batch.columns().iter();
        let columns: Vec<_> = columns.map(|column| ArrayFormatter::try_new(column, &options).unwrap()).collect();
        lines.extend((0..batch.num_rows()).map(|row| {
            let values: Vec<_> = columns.iter().map(|c| c.value(row).to_string()).collect();
            values.join("|")
        }));
    }
    lines.sort();
    lines
}

#[track_caller]
pub(crate) fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no `{part}` in: {text}");
    }
}

/// 600 rows, and more bytes than the queues and sockets between server and consumer can hold.
pub(crate) const LARGE: &str = "CREATE TABLE t AS
    SELECT n AS k, repeat('x', 100000) AS filler FROM generate_series(1, 600) n";

pub(crate) async fn count(stream: SendableRecordBatchStream) -> Result<usize> {
    stream.try_fold(0, async |rows, batch| Ok(rows + batch.num_rows())).await
}
