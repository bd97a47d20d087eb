//! Stages that run in order, each of which can read the results of those before it.

use std::sync::Arc;

use datafusion::common::{Result, ScalarValue, exec_err};
use datafusion::logical_expr::physical_planning_context::{ScalarSubqueryResults, SubqueryIndex};

use super::{Fragment, Operator, Relation, Scope};
use crate::dataflow::keys::KeyColumns;

#[derive(Debug)]
pub(crate) enum Stage {
    Rows(Operator),
    /// Rows that are bound for a keyed state, and so are wanted in its partitions.
    Partitioned(Operator, KeyColumns),
    Fragment(Box<Fragment>),
    /// Makes the result of a stage the value of a scalar subquery.
    Scalar {
        stage: usize,
        results: ScalarSubqueryResults,
        index: usize,
    },
}

#[derive(Debug, Default)]
pub(crate) struct Program {
    pub(crate) stages: Vec<Stage>,
}

impl Program {
    /// The result of each stage.
    pub(crate) async fn run(&self, scope: Scope<'_>) -> Result<Vec<Arc<Relation>>> {
        let (workers, mut done) = (scope.workers, Vec::with_capacity(self.stages.len()));
        for stage in &self.stages {
            let scope = Scope { stages: &done, ..scope };
            let rows = match stage {
                Stage::Rows(operator) => operator.flow(scope)?.collect(workers)?,
                Stage::Partitioned(operator, key) => operator.flow(scope)?.partition(key, workers)?,
                Stage::Fragment(fragment) => Box::pin(fragment.run(&done, workers)).await?,
                Stage::Scalar { stage, results, index } => {
                    if *index == 0 {
                        results.clear();
                    }
                    results.set(SubqueryIndex::new(*index), done[*stage].only_value("a scalar subquery")?)?;
                    done[*stage].clone()
                }
            };
            done.push(rows);
        }
        Ok(done)
    }
}

impl Relation {
    /// The value of a table of one column and at most one row. With no row it is NULL.
    pub(crate) fn only_value(&self, what: &str) -> Result<ScalarValue> {
        match (self.pieces().next(), self.rows()) {
            (None, _) => ScalarValue::try_new_null(self.schema.field(0).data_type()),
            (Some(piece), 1) => ScalarValue::try_from_array(piece.load()?.column(0), 0),
            (_, rows) => exec_err!("{what} must give at most one row, and gave {rows}"),
        }
    }
}
