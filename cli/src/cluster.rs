//! `cairnflow scheduler`, `cairnflow executor` and `--cluster`.

use std::net::IpAddr;
use std::num::NonZeroUsize;

use clap::{Args, Subcommand};

use crate::arguments::{size, threads};

#[derive(Subcommand)]
pub(crate) enum Server {
    /// Hand the work of drivers to executors
    Scheduler {
        #[command(flatten)]
        listening: Listening,

        /// Listen on this port, or with 0 on any that is free
        #[arg(long, default_value_t = 50050)]
        port: u16,
    },
    /// Do work for a scheduler
    Executor {
        /// The scheduler to join
        #[arg(long, value_name = "HOST:PORT")]
        scheduler: String,

        #[command(flatten)]
        listening: Listening,

        /// Listen on this port and the next [default: any two that are free]
        #[arg(long)]
        port: Option<u16>,

        /// Compute on this many threads [default: every core]
        #[arg(long, value_name = "N", value_parser = threads)]
        threads: Option<NonZeroUsize>,

        /// Spill to disk past this much memory, such as 512M or 4G [default: 70% of what there is]
        #[arg(long, value_name = "SIZE", value_parser = size)]
        memory_limit: Option<usize>,
    },
}

#[derive(Args)]
pub(crate) struct Listening {
    /// Listen on this address. Nothing is authenticated or encrypted, so give only one on a private network
    #[arg(long, value_name = "IP", default_value = "127.0.0.1")]
    bind: IpAddr,

    /// The name under which other hosts reach this one [default: the address of --bind]
    #[arg(long, value_name = "NAME")]
    host: Option<String>,
}

#[cfg(feature = "cluster")]
pub(crate) use with_ballista::{connect, serve};
#[cfg(not(feature = "cluster"))]
pub(crate) use without_ballista::{connect, serve};

#[cfg(feature = "cluster")]
mod with_ballista {
    use std::net::{IpAddr, SocketAddr};

    use cairnflow::Session;
    use cairnflow_cluster::{Executor, Scheduler};

    use super::{Listening, Server};
    use crate::failure::Failure;

    pub(crate) async fn connect(session: &Session, address: &str) -> Result<(), Failure> {
        Ok(cairnflow_cluster::connect(session, address).await?)
    }

    pub(crate) async fn serve(server: Server) -> Result<(), Failure> {
        cairnflow_cluster::forward_logs();
        match server {
            Server::Scheduler { listening, port } => {
                let host = listening.name()?;
                let scheduler = Scheduler::bind(SocketAddr::new(listening.bind, port), host.clone())?;
                eprintln!("listening at df://{host}:{}", scheduler.port()?);
                Ok(scheduler.serve().await?)
            }
            Server::Executor { scheduler, listening, port, threads, memory_limit } => {
                let mut executor = Executor::new(scheduler);
                (executor.bind, executor.host, executor.port) = (listening.bind, Some(listening.name()?), port);
                (executor.threads, executor.memory_limit) = (threads, memory_limit);
                Ok(executor.serve().await?)
            }
        }
    }

    impl Listening {
        fn name(&self) -> Result<String, Failure> {
            match (&self.host, self.bind) {
                (Some(host), _) => Ok(host.clone()),
                (None, every) if every.is_unspecified() => Err(Failure::Error(format!(
                    "--bind {every} needs --host, the name by which others reach this host"
                ))),
                (None, IpAddr::V4(address)) => Ok(address.to_string()),
                (None, IpAddr::V6(address)) => Ok(format!("[{address}]")),
            }
        }
    }
}

#[cfg(not(feature = "cluster"))]
mod without_ballista {
    use cairnflow::Session;

    use super::Server;
    use crate::failure::Failure;

    pub(crate) async fn connect(_session: &Session, _address: &str) -> Result<(), Failure> {
        Err(missing("--cluster"))
    }

    pub(crate) async fn serve(server: Server) -> Result<(), Failure> {
        Err(missing(if matches!(server, Server::Scheduler { .. }) { "a scheduler" } else { "an executor" }))
    }

    fn missing(what: &str) -> Failure {
        Failure::Error(format!("{what} needs the cargo feature `cluster`: build with --features cairnflow-cli/cluster"))
    }
}
