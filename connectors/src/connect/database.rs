//! One database on one server, and the connections to it.

use std::collections::HashSet;
use std::fmt;
use std::sync::Arc;
use std::time::{Duration, Instant};

use datafusion::common::{Result, plan_err};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::settings::{Link, Settings};
use super::transaction::Transaction;
use super::url::Parameters;

/// Long enough to carry a connection from planning to execution, and on through a script.
const IDLE_LIFETIME: Duration = Duration::from_secs(3);
const DEFAULT_MAX_CONNECTIONS: usize = 8;
const OLDEST_VERSION: u32 = 90400;

pub(crate) struct Database {
    pool: Arc<Pool>,
    pub(crate) server: Server,
    max_connections: Option<usize>,
}

/// What kind of server it is.
#[derive(Debug)]
pub(crate) struct Server {
    /// As in `server_version_num`: 150004 is 15.4.
    pub(crate) version: u32,
    /// The text of `version()`.
    pub(crate) banner: String,
    /// True of Greenplum's forks too.
    pub(crate) is_greenplum: bool,
    pub(crate) is_utf8: bool,
    /// The settings that it has, less those that the user gave in the connection's `options`.
    pub(super) free_settings: HashSet<String>,
}

impl Database {
    pub(crate) async fn connect(
        url: &str,
        overrides: &Parameters,
        max_connections: Option<usize>,
    ) -> Result<Arc<Self>> {
        let slots = max_connections.unwrap_or(DEFAULT_MAX_CONNECTIONS);
        let pool = Arc::new(Pool {
            settings: Settings::resolve(url, overrides)?,
            idle: Mutex::default(),
            slots: Arc::new(Semaphore::new(slots)),
        });
        let transaction = pool.begin("READ ONLY", pool.slot()).await?;
        let row = transaction
            .row(
                "SELECT current_setting('server_version_num'), version(),
                     current_setting('server_encoding') = 'UTF8',
                     EXISTS (SELECT 1 FROM pg_class
                             WHERE relname = 'gp_segment_configuration' AND oid < 16384)",
            )
            .await?;
        let settings = transaction.rows("SELECT name FROM pg_settings WHERE source <> 'client'").await?;
        transaction.commit().await?;
        let server = Server {
            version: row.get(0)?,
            banner: row.get(1)?,
            is_utf8: row.is_true(2),
            is_greenplum: row.is_true(3),
            free_settings: settings.iter().map(|row| row.get(0)).collect::<Result<_>>()?,
        };
        if server.version < OLDEST_VERSION {
            let banner = server.banner;
            return plan_err!("Postgres 9.4 or Greenplum 6 is the oldest supported, not {banner}");
        }
        Ok(Arc::new(Self { pool, server, max_connections }))
    }

    /// The server as OpenLineage names it.
    pub(crate) fn namespace(&self) -> String {
        format!("postgres://{}", self.pool.settings.address())
    }

    pub(crate) fn name(&self) -> &str {
        &self.pool.settings.dbname
    }

    /// The parameters with which another process reaches it, given credentials of its own.
    pub(crate) fn without_credentials(&self) -> &Parameters {
        &self.pool.settings.without_credentials
    }

    /// The most connections that one scan should use, for an engine with this many threads.
    pub(crate) fn streams(&self, threads: usize) -> usize {
        let default = threads.clamp(1, DEFAULT_MAX_CONNECTIONS);
        self.max_connections.unwrap_or(default)
    }

    /// Starts a transaction that a statement cannot do without. It never waits for a free slot,
    /// which another part of the same statement may hold.
    pub(crate) async fn begin(&self, modes: &str) -> Result<Transaction> {
        self.pool.begin(modes, self.pool.slot()).await
    }

    /// Starts a transaction only if `max_connections` has room for it.
    pub(crate) async fn begin_spare(&self, modes: &str) -> Result<Option<Transaction>> {
        match self.pool.slot() {
            None => Ok(None),
            slot => self.pool.begin(modes, slot).await.map(Some),
        }
    }
}

impl fmt::Debug for Database {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace(), self.name())
    }
}

pub(super) struct Pool {
    settings: Settings,
    idle: Mutex<Vec<(Link, Instant)>>,
    slots: Arc<Semaphore>,
}

impl Pool {
    fn slot(&self) -> Option<OwnedSemaphorePermit> {
        Arc::clone(&self.slots).try_acquire_owned().ok()
    }

    async fn begin(self: &Arc<Self>, modes: &str, slot: Option<OwnedSemaphorePermit>) -> Result<Transaction> {
        loop {
            let idle = self.idle.lock().pop();
            let was_idle = idle.is_some();
            let link = match idle {
                Some((link, _)) => link,
                None => self.settings.dial().await?,
            };
            let transaction = Transaction::new(link, Arc::clone(self));
            match transaction.execute(&format!("BEGIN {modes}")).await {
                Ok(()) => return Ok(transaction.holding(slot)),
                // The server may have closed it in the meantime.
                Err(_) if was_idle => {}
                Err(error) => return Err(error),
            }
        }
    }

    pub(super) fn put_back(self: &Arc<Self>, link: Link) {
        self.idle.lock().push((link, Instant::now()));
        let pool = Arc::downgrade(self);
        tokio::spawn(async move {
            tokio::time::sleep(IDLE_LIFETIME).await;
            if let Some(pool) = pool.upgrade() {
                let mut idle = pool.idle.lock();
                idle.retain(|(_, since)| since.elapsed() < IDLE_LIFETIME);
            }
        });
    }
}
