//! Making a session, or adding Cairnflow to a program's own.

use std::num::NonZeroUsize;
use std::sync::Arc;

use cairnflow_connectors::PostgresTable;
use cairnflow_ops::als::{CallPlanner, PushFilterIntoCall, models_called_by};
use cairnflow_runtime::dataflow::DataflowPlanner;
use cairnflow_runtime::{Environment, LoopOptions, LoopPlanner, Observer, external};
use cairnflow_stores::{Dataset, Store};
use datafusion::common::{Result, plan_err};
use datafusion::datasource::source_as_provider;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_planner::ExtensionPlanner;
use datafusion::prelude::{SessionConfig, SessionContext};
use sysinfo::System;

use super::Session;
use super::planner::Planner;
use crate::files::{AbandonFailedWrites, ConnectingRegistry, CsvFactory};
use crate::models::{MatrixFactorization, ModelTypes};
use crate::{ModelType, system};

const DEFAULT_STORE: &str = ".cairnflow";
/// The rest is for what the pool does not count, and for the page cache that spilling relies on.
const DEFAULT_MEMORY_SHARE: f64 = 0.7;

/// The choices for a [`Session`]. All have defaults.
#[derive(Default)]
pub struct SessionBuilder {
    store: Option<Store>,
    threads: Option<NonZeroUsize>,
    memory_limit: Option<usize>,
    observer: Option<Arc<dyn Observer>>,
    model_types: Vec<Arc<dyn ModelType>>,
    planners: Vec<Arc<dyn ExtensionPlanner + Send + Sync>>,
}

impl SessionBuilder {
    /// Where models, checkpoints and lineage go. The default is `.cairnflow` in the working folder.
    pub fn store(self, store: Store) -> Self {
        Self { store: Some(store), ..self }
    }

    /// How many threads compute. The default, and what 0 means, is the context's `target_partitions`.
    pub fn threads(self, threads: usize) -> Self {
        Self { threads: NonZeroUsize::new(threads), ..self }
    }

    /// The size of the memory pool, in bytes. By default a new context gets 70% of what the machine
    /// or container has, and a program's own keeps its pool.
    pub fn memory_limit(self, bytes: usize) -> Self {
        Self { memory_limit: Some(bytes), ..self }
    }

    /// Who is told of progress and notices. By default notices go to `tracing`.
    pub fn observer(self, observer: Arc<dyn Observer>) -> Self {
        Self { observer: Some(observer), ..self }
    }

    /// Lets `CREATE MODEL` make another type of model.
    pub fn model_type(mut self, model_type: Arc<dyn ModelType>) -> Self {
        self.model_types.push(model_type);
        self
    }

    /// Plans the program's own extension nodes where they share a plan with Cairnflow's.
    /// Plans without Cairnflow's nodes go to the context's own `QueryPlanner`.
    pub fn extension_planner(mut self, planner: Arc<dyn ExtensionPlanner + Send + Sync>) -> Self {
        self.planners.push(planner);
        self
    }

    /// Makes a session on a new context.
    pub fn build(mut self) -> Result<Session> {
        let mut config = SessionConfig::new().with_information_schema(true);
        if let Some(threads) = self.threads {
            config = config.with_target_partitions(threads.get());
        }
        self.memory_limit = self.memory_limit.or_else(default_memory_limit);
        // A cached listing never expires, so it would hide the files that are added to a folder.
        let runtime = RuntimeEnvBuilder::new().with_object_list_cache_limit(0).build_arc()?;
        self.add_to(&SessionContext::new_with_config_rt(config, runtime))
    }

    /// Adds Cairnflow to a program's own context, which keeps its tables, functions and settings.
    pub fn add_to(self, context: &SessionContext) -> Result<Session> {
        let mut state = context.state();
        if Environment::of(state.config()).is_ok() {
            return plan_err!("Cairnflow has already been added to this context");
        }
        let store = self.store.map_or_else(|| Store::open(DEFAULT_STORE).map_err(external), Ok)?;
        let threads = self.threads.map_or(state.config().target_partitions(), NonZeroUsize::get);
        let mut environment = Environment::new(store.clone(), threads)?.with_source_namer(name_sources);
        if let Some(observer) = self.observer {
            environment = environment.with_observer(observer);
        }
        let environment = Arc::new(environment);

        state.config_mut().set_extension(environment.clone());
        state.config_mut().options_mut().extensions.insert(LoopOptions::default());
        state.table_factories_mut().insert("CSV".to_owned(), Arc::new(CsvFactory));
        cairnflow_connectors::register(&mut state);
        system::register(&state, store)?;

        let registry = Arc::new(ConnectingRegistry(state.runtime_env().object_store_registry.clone()));
        let mut runtime = RuntimeEnvBuilder::from_runtime_env(state.runtime_env()).with_object_store_registry(registry);
        if let Some(bytes) = self.memory_limit {
            runtime = runtime.with_memory_limit(bytes, 1.0);
        }
        let mut planners = self.planners;
        planners.extend([Arc::new(LoopPlanner) as _, Arc::new(CallPlanner) as _]);
        let planner = Planner { planners, fallback: state.query_planner().clone() };
        let mut rules = state.optimizers().to_vec();
        let filter_rule = rules.iter().position(|rule| rule.name() == "push_down_filter");
        rules.insert(filter_rule.map_or(rules.len(), |place| place + 1), Arc::new(PushFilterIntoCall));
        *context.state_ref().write() = SessionStateBuilder::new_from_existing(state)
            .with_session_id(context.session_id())
            .with_runtime_env(runtime.build_arc()?)
            .with_optimizer_rules(rules)
            .with_physical_optimizer_rule(Arc::new(AbandonFailedWrites))
            .with_query_planner(Arc::new(DataflowPlanner(Arc::new(planner))))
            .build();

        let matrix_factorization = Arc::new(MatrixFactorization::default());
        let model_types = ModelTypes::new([matrix_factorization.clone() as _].into_iter().chain(self.model_types));
        Ok(Session { context: context.clone(), environment, model_types, matrix_factorization })
    }
}

fn name_sources(node: &LogicalPlan) -> Vec<Dataset> {
    let LogicalPlan::TableScan(scan) = node else { return models_called_by(node) };
    let provider = source_as_provider(&scan.source).ok();
    let source = provider.and_then(|provider| Some(provider.downcast_ref::<PostgresTable>()?.source()));
    source.map(|(namespace, name)| Dataset { namespace, name, version: None, table: None }).into_iter().collect()
}

fn default_memory_limit() -> Option<usize> {
    let mut system = System::new();
    system.refresh_memory();
    let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
    let bytes = system.total_memory().min(container);
    (bytes > 0).then_some((bytes as f64 * DEFAULT_MEMORY_SHARE) as usize)
}
