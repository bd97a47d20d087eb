//! A dataflow loop in a logical plan, before and after it is lowered to the loop operator.

mod identity;
mod lower;
mod node;
mod shared;
mod table;

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use datafusion::arrow::datatypes::SchemaRef;
use datafusion::common::{DFSchemaRef, Result};
use datafusion::logical_expr::{Expr, LogicalPlan};

use super::AfterRound;
pub use lower::DataflowPlanner;
pub(super) use node::DataflowNode;
pub(crate) use shared::plan_shared;
pub(super) use table::{LoopId, LoopTable, Role, any_node, scan_as};

/// All that there is to a loop besides its [`Plans`].
#[derive(Debug)]
pub(super) struct Definition {
    pub(super) id: LoopId,
    pub(super) name: String,
    pub(super) states: Vec<StateDefinition>,
    /// The state that each step updates.
    pub(super) updates: Vec<usize>,
    pub(super) rounds: Option<u64>,
    pub(super) version: Option<String>,
    pub(super) hook: Option<Hook>,
    pub(super) schema: DFSchemaRef,
}

#[derive(Debug)]
pub(super) struct StateDefinition {
    pub(super) name: String,
    /// The columns of its first rows, to which a step's rows are cast.
    pub(super) arriving: SchemaRef,
    /// The columns that it is read with. An aggregate may change a type.
    pub(super) visible: SchemaRef,
    /// A state with none is replaced whole.
    pub(super) keying: Option<Keying>,
}

#[derive(Debug)]
pub(super) struct Keying {
    pub(super) columns: Vec<usize>,
    /// By the column that each fills. They read arriving rows.
    pub(super) aggregates: BTreeMap<usize, Expr>,
    pub(super) forwards_every_row: bool,
}

type HookFn = dyn Fn(&AfterRound<'_>) -> Result<()> + Send + Sync;

pub(super) struct Hook(pub(super) Arc<HookFn>);

/// The queries of a loop.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Hash)]
pub(super) struct Plans {
    /// One for each state.
    pub(super) first_rows: Vec<LogicalPlan>,
    /// In the order of [`Definition::updates`].
    pub(super) steps: Vec<LogicalPlan>,
    pub(super) until: Option<LogicalPlan>,
    pub(super) result: LogicalPlan,
}

impl Plans {
    pub(super) fn iter(&self) -> impl Iterator<Item = &LogicalPlan> {
        self.first_rows.iter().chain(&self.steps).chain(&self.until).chain([&self.result])
    }

    /// Changes each plan, in the order of [`iter`](Self::iter).
    fn map(&self, mut change: impl FnMut(&LogicalPlan) -> Result<LogicalPlan>) -> Result<Self> {
        Ok(Self {
            first_rows: self.first_rows.iter().map(&mut change).collect::<Result<_>>()?,
            steps: self.steps.iter().map(&mut change).collect::<Result<_>>()?,
            until: self.until.as_ref().map(&mut change).transpose()?,
            result: change(&self.result)?,
        })
    }
}

impl StateDefinition {
    pub(super) fn frontier_schema(&self) -> &SchemaRef {
        match &self.keying {
            Some(keying) if keying.forwards_every_row => &self.arriving,
            _ => &self.visible,
        }
    }
}

impl fmt::Display for StateDefinition {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some(keying) = &self.keying else { return write!(f, "replace {}", self.name) };
        let name = |column: usize| self.visible.field(column).name();
        let key: Vec<_> = keying.columns.iter().map(|&column| name(column).as_str()).collect();
        write!(f, "update {} by ({})", self.name, key.join(", "))?;
        for (&column, aggregate) in &keying.aggregates {
            write!(f, " with {} = {aggregate}", name(column))?;
        }
        write!(f, " forwarding {}", if keying.forwards_every_row { "every row" } else { "changes" })
    }
}

impl fmt::Debug for Hook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Hook")
    }
}
