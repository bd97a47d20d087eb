//! What a run of a dataflow loop is recognised by, besides the rows of its inputs.

use std::any::{Any, TypeId};
use std::collections::{BTreeMap, HashSet};
use std::sync::LazyLock;

use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::common::tree_node::{TreeNode, TreeNodeRecursion};
use datafusion::config::ConfigOptions;
use datafusion::execution::SessionStateDefaults;
use datafusion::logical_expr::{Expr, LogicalPlan, WindowFunctionDefinition};
use xxhash_rust::xxh3::Xxh3;

use super::{Definition, Plans};
use crate::Digest;

/// The types that implement DataFusion's own functions. A name would not do, as a user can replace one.
static BUILT_IN: LazyLock<HashSet<TypeId>> = LazyLock::new(|| {
    let mut types = HashSet::new();
    types.extend(SessionStateDefaults::default_scalar_functions().iter().map(|it| type_of(&**it.inner())));
    types.extend(SessionStateDefaults::default_higher_order_functions().iter().map(|it| type_of(&**it.inner())));
    types.extend(SessionStateDefaults::default_aggregate_functions().iter().map(|it| type_of(&**it.inner())));
    types.extend(SessionStateDefaults::default_window_functions().iter().map(|it| type_of(&**it.inner())));
    types
});

fn type_of(implementation: &dyn Any) -> TypeId {
    implementation.type_id()
}

/// The parameters of a loop whose invariants have been hoisted, or none if it runs code with no version.
pub(super) fn parameters(
    definition: &Definition,
    plans: &Plans,
    options: &ConfigOptions,
) -> Result<Option<BTreeMap<String, String>>> {
    let mut fingerprint = Fingerprint::default();
    for state in &definition.states {
        fingerprint.add(&state.to_string());
        state.arriving.fields().iter().for_each(|field| fingerprint.add(&field.data_type().to_string()));
        state.keying.iter().flat_map(|it| it.aggregates.values()).try_for_each(|expr| fingerprint.add_expr(expr))?;
    }
    fingerprint.add(&format!("{:?}", definition.updates));
    plans.iter().try_for_each(|plan| fingerprint.add_plan(plan))?;
    if fingerprint.has_foreign_code && definition.version.is_none() {
        return Ok(None);
    }

    let parameters = [
        ("step", Some(format!("{:032x}", fingerprint.hasher.digest128()))),
        ("rounds", definition.rounds.map(|rounds| rounds.to_string())),
        ("version", definition.version.clone()),
        ("time zone", options.execution.time_zone.clone()),
        ("ANSI mode", options.execution.enable_ansi_mode.then(|| "on".to_owned())),
        // Partial aggregates are stored in the form that DataFusion gives them.
        ("DataFusion version", Some(datafusion::DATAFUSION_VERSION.to_owned())),
    ];
    Ok(Some(parameters.into_iter().filter_map(|(name, value)| Some((name.to_owned(), value?))).collect()))
}

/// A hash of plans as `EXPLAIN` shows them, and of what it leaves out or cuts short.
#[derive(Default)]
struct Fingerprint {
    hasher: Xxh3,
    has_foreign_code: bool,
}

impl Fingerprint {
    fn add(&mut self, text: &str) {
        self.hasher.update(&(text.len() as u64).to_le_bytes());
        self.hasher.update(text.as_bytes());
    }

    fn add_plan(&mut self, plan: &LogicalPlan) -> Result<()> {
        self.add(&plan.display_indent_schema().to_string());
        plan.apply_with_subqueries(|node| {
            match node {
                LogicalPlan::Join(join) => self.add(&format!("{:?} {}", join.null_equality, join.null_aware)),
                LogicalPlan::Unnest(unnest) => self.add(&format!("{:?}", unnest.options)),
                LogicalPlan::Extension(_) => self.has_foreign_code = true,
                _ => {}
            }
            node.apply_expressions(|expr| self.add_expr(expr).map(|()| TreeNodeRecursion::Continue))
        })?;
        Ok(())
    }

    fn add_expr(&mut self, expr: &Expr) -> Result<()> {
        expr.apply(|expr| {
            if let Expr::Literal(value, _) = expr {
                let (batch, mut digest) = (RecordBatch::try_from_iter([("", value.to_array()?)])?, Digest::default());
                digest.add(&batch)?;
                self.add(&digest.to_text(batch.schema_ref()));
            }
            self.has_foreign_code |= is_foreign(expr);
            Ok(TreeNodeRecursion::Continue)
        })?;
        Ok(())
    }
}

fn is_foreign(expr: &Expr) -> bool {
    let implementation = match expr {
        Expr::ScalarFunction(call) => type_of(&**call.func.inner()),
        Expr::HigherOrderFunction(call) => type_of(&**call.func.inner()),
        Expr::AggregateFunction(call) => type_of(&**call.func.inner()),
        Expr::WindowFunction(call) => match &call.fun {
            WindowFunctionDefinition::AggregateUDF(function) => type_of(&**function.inner()),
            WindowFunctionDefinition::WindowUDF(function) => type_of(&**function.inner()),
        },
        other => return matches!(other, Expr::ScalarVariable(..)),
    };
    !BUILT_IN.contains(&implementation)
}
