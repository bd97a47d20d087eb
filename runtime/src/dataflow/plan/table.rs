//! The tables that exist only inside a loop.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use async_trait::async_trait;
use datafusion::arrow::datatypes::SchemaRef;
use datafusion::catalog::{Session, TableProvider};
use datafusion::common::tree_node::TreeNodeRecursion;
use datafusion::common::{DFSchemaRef, Result, TableReference, plan_err};
use datafusion::datasource::{DefaultTableSource, provider_as_source};
use datafusion::logical_expr::{Expr, LogicalPlan, TableScan, TableType};
use datafusion::physical_plan::ExecutionPlan;

/// Tells a loop's tables from those of a loop inside it. It is no part of a run's identity.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Hash)]
pub(crate) struct LoopId(u64);

impl LoopId {
    pub(crate) fn new() -> Self {
        static NEXT: AtomicU64 = AtomicU64::new(0);
        Self(NEXT.fetch_add(1, Relaxed))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    /// A state as the round began.
    State(usize),
    Frontier(usize),
    /// The rows that a state's step has given in this round.
    Update(usize),
    /// A part of a query that has been hoisted out of the loop.
    Invariant(usize),
}

#[derive(Debug)]
pub(crate) struct LoopTable {
    pub(crate) owner: LoopId,
    pub(crate) role: Role,
    pub(crate) schema: SchemaRef,
}

impl LoopTable {
    /// The table that `plan` scans, if it is a scan of one.
    pub(crate) fn of(plan: &LogicalPlan) -> Option<&Self> {
        provider_of(plan)?.downcast_ref()
    }
}

#[async_trait]
impl TableProvider for LoopTable {
    fn schema(&self) -> SchemaRef {
        self.schema.clone()
    }

    fn table_type(&self) -> TableType {
        TableType::Temporary
    }

    async fn scan(
        &self,
        _session: &dyn Session,
        _projection: Option<&Vec<usize>>,
        _filters: &[Expr],
        _limit: Option<usize>,
    ) -> Result<Arc<dyn ExecutionPlan>> {
        plan_err!("a loop's state can be read only by that loop's steps, stop rule and result, in a Cairnflow session")
    }
}

pub(super) fn provider_of(plan: &LogicalPlan) -> Option<&dyn TableProvider> {
    let LogicalPlan::TableScan(scan) = plan else { return None };
    Some(scan.source.downcast_ref::<DefaultTableSource>()?.table_provider.as_ref())
}

/// A scan that stands in for a plan with the columns `schema`, whatever their qualifiers.
pub(crate) fn scan_as(name: String, table: Arc<dyn TableProvider>, schema: DFSchemaRef) -> LogicalPlan {
    LogicalPlan::TableScan(TableScan {
        table_name: TableReference::bare(name),
        source: provider_as_source(table),
        projection: None,
        projected_schema: schema,
        filters: Vec::new(),
        fetch: None,
        statistics_requests: Default::default(),
    })
}

/// Whether any node of a plan or its subqueries passes `test`.
pub(crate) fn any_node(plan: &LogicalPlan, test: &dyn Fn(&LogicalPlan) -> bool) -> bool {
    let walk = plan.apply_with_subqueries(|node| {
        Ok(if test(node) { TreeNodeRecursion::Stop } else { TreeNodeRecursion::Continue })
    });
    matches!(walk, Ok(TreeNodeRecursion::Stop))
}
