//! Ballista's scheduler.

use std::net::SocketAddr;
use std::sync::Arc;

use ballista_core::error::BallistaError;
use ballista_core::utils::{default_config_producer, default_session_builder};
use ballista_scheduler::cluster::BallistaCluster;
use ballista_scheduler::config::{SchedulerConfig, TaskDistributionPolicy};
use ballista_scheduler::scheduler_process::{create_scheduler, start_grpc_service_with_listener};
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::execution::object_store::ObjectStoreRegistry;
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::execution::{SessionState, SessionStateBuilder};
use datafusion::object_store::ObjectStore;
use datafusion::object_store::memory::InMemory;
use datafusion::prelude::SessionConfig;
use datafusion_proto::protobuf::{LogicalPlanNode, PhysicalPlanNode};
use tokio::net::{TcpListener, TcpSocket};
use url::Url;

use crate::MOST_MESSAGE_BYTES;
use crate::codec::{Codec, Role};

/// An executor that has been silent for this many seconds is dead, and others repeat its tasks.
const EXECUTOR_TIMEOUT: u64 = 15;
/// A job fails after this many seconds with no executor at all.
const EMPTY_CLUSTER_WAIT: u64 = 60;
/// A loop leaves a job in each round, so their plans are kept for only this many seconds.
const FINISHED_JOBS_LAST: u64 = 60;

/// Hands tasks to executors. It holds no credentials and reads no data, and it authenticates nobody.
#[derive(Debug)]
pub struct Scheduler {
    listener: TcpListener,
    host: String,
}

impl Scheduler {
    /// Listens on `address`, in which port 0 is any free one. Executors must be able to reach it as `host`.
    pub fn bind(address: SocketAddr, host: String) -> Result<Self> {
        let listen = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4()? } else { TcpSocket::new_v6()? };
            socket.set_reuseaddr(cfg!(unix))?;
            // Connections inherit this. Without it a small reply can wait 40 ms for an acknowledgement.
            socket.set_nodelay(true)?;
            socket.bind(address)?;
            socket.listen(1024)
        };
        Ok(Self {
            listener: listen().map_err(|error| exec_datafusion_err!("cannot listen on {address}: {error}"))?,
            host,
        })
    }

    /// The port that it listens on.
    pub fn port(&self) -> Result<u16> {
        Ok(self.listener.local_addr()?.port())
    }

    /// Serves until it is dropped.
    pub async fn serve(self) -> Result<()> {
        let config = SchedulerConfig {
            bind_port: self.port()?,
            external_host: self.host,
            // On an idle cluster this gives the nth task of every job to the same executor, which has its blocks.
            task_distribution: TaskDistributionPolicy::RoundRobin,
            executor_timeout_seconds: EXECUTOR_TIMEOUT,
            expire_dead_executor_interval_seconds: 1,
            no_executors_grace_period_seconds: EMPTY_CLUSTER_WAIT,
            finished_job_state_clean_up_interval_seconds: FINISHED_JOBS_LAST,
            // The driver says when it has read a result, which may take any time.
            finished_job_data_clean_up_interval_seconds: 0,
            grpc_server_max_decoding_message_size: MOST_MESSAGE_BYTES,
            grpc_server_max_encoding_message_size: MOST_MESSAGE_BYTES,
            grpc_client_max_message_size: MOST_MESSAGE_BYTES,
            ..SchedulerConfig::default()
        };
        let cluster =
            BallistaCluster::new_memory(&config.scheduler_id, Arc::new(session), Arc::new(default_config_producer));
        let codec = Arc::new(Codec::new(Role::Scheduler(cluster.cluster_state())));
        let config = Arc::new(SchedulerConfig { override_physical_codec: Some(codec), ..config });
        let serve = async {
            let scheduler = create_scheduler::<LogicalPlanNode, PhysicalPlanNode>(cluster, config).await?;
            start_grpc_service_with_listener(self.listener, scheduler).await
        };
        serve.await.map_err(BallistaError::into_datafusion)
    }
}

fn session(config: SessionConfig) -> Result<SessionState> {
    let runtime = RuntimeEnvBuilder::new().with_object_store_registry(Arc::new(EmptyStores)).build_arc()?;
    Ok(SessionStateBuilder::new_from_existing(default_session_builder(config)?).with_runtime_env(runtime).build())
}

/// Decoding a scan looks up its store, but never reads from it.
#[derive(Debug)]
struct EmptyStores;

impl ObjectStoreRegistry for EmptyStores {
    fn register_store(&self, _url: &Url, _store: Arc<dyn ObjectStore>) -> Option<Arc<dyn ObjectStore>> {
        None
    }

    fn get_store(&self, _url: &Url) -> Result<Arc<dyn ObjectStore>> {
        Ok(Arc::new(InMemory::new()))
    }
}
