//! The `cairnflow` command.

mod arguments;
mod cluster;
mod failure;
mod output;
mod progress;
mod runner;
mod shell;

use std::io::IsTerminal;
use std::process::ExitCode;
use std::sync::Arc;

use cairnflow::Session;
use cairnflow::runtime::external;
use cairnflow::stores::{OpenLineage, Store};
use datafusion::common::Result;
use tracing_subscriber::filter::LevelFilter;

use arguments::Arguments;
use failure::Failure;
use progress::Reporter;
use runner::Runner;

#[global_allocator]
static ALLOCATOR: mimalloc::MiMalloc = mimalloc::MiMalloc;

/// Planning recurses as deep as a statement is. Only the part that is used takes memory.
const STACK_BYTES: usize = 128 << 20;

fn main() -> ExitCode {
    let arguments = Arguments::read();
    if let Some(level) = arguments.log.or(arguments.server.as_ref().map(|_| LevelFilter::WARN)) {
        tracing_subscriber::fmt().with_max_level(level).with_writer(std::io::stderr).init();
    }
    let threads =
        arguments.threads.or_else(|| std::thread::available_parallelism().ok()).map_or(1, |threads| threads.get());
    let runtime = match tokio::runtime::Builder::new_multi_thread()
        .worker_threads(threads)
        .thread_stack_size(STACK_BYTES)
        .enable_all()
        .build()
    {
        Ok(runtime) => runtime,
        Err(error) => return Failure::from(error).report(),
    };
    let outcome = runtime.block_on(run(arguments, threads));
    // A thread may be blocked on standard input, and nothing is left that is worth waiting for.
    runtime.shutdown_background();
    outcome.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

async fn run(mut arguments: Arguments, threads: usize) -> Result<(), Failure> {
    if let Some(server) = arguments.server.take() {
        return cluster::serve(server).await;
    }
    let reporter = Arc::new(Reporter::new(arguments.quiet));
    let mut builder = Session::builder().store(open_store(&arguments)?).threads(threads).observer(reporter.clone());
    if let Some(bytes) = arguments.memory_limit {
        builder = builder.memory_limit(bytes);
    }
    let session = builder.build()?;
    let runner = Runner {
        session: session.clone(),
        parameters: arguments.parameters.into_iter().collect(),
        format: arguments.format,
    };

    let connected = match &arguments.cluster {
        Some(address) => cluster::connect(&session, address).await,
        None => Ok(()),
    };
    let outcome = if connected.is_err() {
        connected
    } else if !arguments.scripts.is_empty() {
        runner::interruptible(runner.run_scripts(arguments.scripts)).await
    } else if std::io::stdin().is_terminal() {
        shell::run(runner).await
    } else {
        runner::interruptible(runner.run_standard_input()).await
    };
    runner::settle(&session).await;
    reporter.clear();
    outcome
}

fn open_store(arguments: &Arguments) -> Result<Store> {
    let store = Store::open(&arguments.store).map_err(external)?;
    let Some(target) = arguments.openlineage.as_deref().filter(|target| !target.is_empty()) else { return Ok(store) };
    let lineage = OpenLineage::new(store.lineage_store().clone(), target).map_err(external)?;
    Ok(store.with_lineage_store(Arc::new(lineage)))
}
