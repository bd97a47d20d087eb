//! Ballista's executor.

use std::net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener};
use std::num::NonZeroUsize;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use ballista_core::error::BallistaError;
use ballista_executor::executor_process::{ExecutorProcessConfig, start_executor_process};
use ballista_executor::executor_server::TERMINATING;
use cairnflow::runtime::remote::{self, Tasks};
use cairnflow::stores::{RunId, Store};
use cairnflow::{Session, als};
use datafusion::common::{Result, exec_datafusion_err, exec_err};
use futures::FutureExt;
use tokio::net::TcpStream;

use crate::MOST_MESSAGE_BYTES;
use crate::address::Address;
use crate::codec::{Codec, Role};
use crate::task::Host;

const HEARTBEAT_SECONDS: u64 = 2;
/// How long an executor waits for its scheduler to start, or to come back.
const SCHEDULER_WAIT: Duration = Duration::from_secs(120);
const RECONNECT_PAUSE: Duration = Duration::from_millis(250);
/// The results of a driver that was killed are removed after this many seconds.
const ABANDONED_RESULTS_LAST: u64 = 24 * 3600;

/// Runs tasks for a scheduler, with this process's own credentials. It authenticates nobody.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Executor {
    /// The scheduler, as `HOST:PORT`.
    pub scheduler: String,
    /// The address to listen on. The default is loopback.
    pub bind: IpAddr,
    /// The name under which other hosts reach it. The default is the address that the scheduler sees.
    pub host: Option<String>,
    /// It listens on this port and the next. The default is any two that are free.
    pub port: Option<u16>,
    /// The default is every core.
    pub threads: Option<NonZeroUsize>,
    /// The size of the memory pool in bytes. The default is that of a session.
    pub memory_limit: Option<usize>,
}

impl Executor {
    /// An executor with the defaults.
    pub fn new(scheduler: impl Into<String>) -> Self {
        let (scheduler, bind) = (scheduler.into(), Ipv4Addr::LOCALHOST.into());
        Self { scheduler, bind, host: None, port: None, threads: None, memory_limit: None }
    }

    /// Serves until the process is interrupted or terminated. If it loses its scheduler, it joins again.
    pub async fn serve(self) -> Result<()> {
        let scheduler: Address = self.scheduler.parse()?;
        let threads = self.threads.or_else(|| std::thread::available_parallelism().ok()).map_or(1, NonZeroUsize::get);
        let builder = Session::builder().store(Store::in_memory()).threads(1);
        let builder = self.memory_limit.into_iter().fold(builder, |builder, bytes| builder.memory_limit(bytes));
        let runtime = builder.build()?.context().runtime_env();
        let executor = remote::Executor::start(als::with_tasks(Tasks::default()), threads, runtime.clone());
        let folder = private_folder()?;

        let mut stopped = Box::pin(stop_signal()?);
        loop {
            tokio::select! {
                () = &mut stopped => return Ok(()),
                reached = wait_for(&scheduler) => reached?,
            }
            let (id, [port, grpc_port], runtime) = (RunId::generate().to_string(), self.ports()?, runtime.clone());
            let listening = SocketAddr::new(self.bind, port).to_string();
            let name = self.host.as_ref().map_or(listening.clone(), |host| format!("{host}:{port}"));
            let host = Arc::new(Host { id: id.clone(), name, executor: executor.clone() });
            let config = ExecutorProcessConfig {
                executor_id: id,
                bind_host: listening.rsplit_once(':').map_or(listening.clone(), |(address, _)| address.to_owned()),
                external_host: self.host.clone(),
                port,
                grpc_port,
                scheduler_host: scheduler.host.clone(),
                scheduler_port: scheduler.port,
                vcores: threads,
                work_dir: Some(folder.path().to_string_lossy().into_owned()),
                job_data_ttl_seconds: ABANDONED_RESULTS_LAST,
                job_data_clean_up_interval_seconds: 3600,
                grpc_max_decoding_message_size: MOST_MESSAGE_BYTES,
                grpc_max_encoding_message_size: MOST_MESSAGE_BYTES,
                executor_heartbeat_interval_seconds: HEARTBEAT_SECONDS,
                // This keeps Ballista from giving each task a pool of its own, beside the one that caches use.
                memory_pool_size: Some(0),
                override_runtime_producer: Some(Arc::new(move |_| Ok(runtime.clone()))),
                override_physical_codec: Some(Arc::new(Codec::new(Role::Executor(host)))),
                ..ExecutorProcessConfig::default()
            };
            TERMINATING.store(false, Ordering::Release);
            start_executor_process(Arc::new(config)).await.map_err(|error: BallistaError| {
                exec_datafusion_err!(
                    "cannot join the scheduler at {scheduler}, which must be able to reach {listening}: {error}"
                )
            })?;
            // Ballista has seen the same signal, and has finished its tasks.
            if (&mut stopped).now_or_never().is_some() {
                return Ok(());
            }
            tracing::warn!("lost the scheduler at {scheduler}, and waiting for it to come back");
        }
    }

    /// Ballista binds the ports itself, and announces the numbers that it was given, so 0 will not do.
    fn ports(&self) -> Result<[u16; 2]> {
        let listen = |offset: u16| {
            let address = SocketAddr::new(
                self.bind,
                self.port.filter(|&port| port != 0).map_or(0, |port| port.saturating_add(offset)),
            );
            TcpListener::bind(address).map_err(|error| exec_datafusion_err!("cannot listen on {address}: {error}"))
        };
        let (data, control) = (listen(0)?, listen(1)?);
        Ok([data.local_addr()?.port(), control.local_addr()?.port()])
    }
}

/// Shuffled rows are the user's data, so others on the host may not read them.
fn private_folder() -> Result<tempfile::TempDir> {
    let mut builder = tempfile::Builder::new();
    #[cfg(unix)]
    builder.permissions(std::os::unix::fs::PermissionsExt::from_mode(0o700));
    let folder = builder.prefix("cairnflow-executor-").tempdir();
    folder.map_err(|error| exec_datafusion_err!("cannot make a temporary folder (see TMPDIR): {error}"))
}

async fn wait_for(scheduler: &Address) -> Result<()> {
    let (deadline, mut has_warned) = (Instant::now() + SCHEDULER_WAIT, false);
    while let Err(error) = TcpStream::connect(scheduler.to_string()).await {
        if Instant::now() > deadline {
            return exec_err!("cannot reach a scheduler at {scheduler}: {error}");
        }
        if !std::mem::replace(&mut has_warned, true) {
            tracing::warn!("waiting for a scheduler at {scheduler}: {error}");
        }
        tokio::time::sleep(RECONNECT_PAUSE).await;
    }
    Ok(())
}

#[cfg(unix)]
fn stop_signal() -> Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn stop_signal() -> Result<impl Future<Output = ()>> {
    Ok(tokio::signal::ctrl_c().map(drop))
}
