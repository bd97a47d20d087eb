//! Resolves a connection string against the environment as libpq does, and dials the result.

use std::env;
use std::path::{Path, PathBuf};
use std::time::Duration;

use datafusion::common::{Result, exec_datafusion_err, exec_err, plan_datafusion_err, plan_err};
use tokio::task::JoinHandle;
use tokio_postgres::config::SslMode;
use tokio_postgres::error::SqlState;
use tokio_postgres::{Client, Config};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::files::{find_password, find_service, in_home};
use super::tls::Tls;
use super::transaction::explain;
use super::url::{self, PARAMETERS, Parameters};

const DEFAULT_PORT: u16 = 5432;
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// Parameters that the driver reads just as libpq does.
const DRIVER_PARAMETERS: &[&str] = &[
    "application_name",
    "channel_binding",
    "keepalives",
    "keepalives_idle",
    "keepalives_interval",
    "options",
    "target_session_attrs",
];

/// Secrets, and the ways to them, which mean nothing on another host.
const CREDENTIALS: &[&str] = &["passfile", "password", "service", "sslcert", "sslkey"];

/// Everything needed to connect. It holds passwords, and so has no `Debug`.
pub(super) struct Settings {
    hosts: Vec<Host>,
    pub(super) dbname: String,
    pub(super) without_credentials: Parameters,
    tls: Tls,
    timeout: Duration,
}

struct Host {
    /// `host:port`
    address: String,
    is_socket: bool,
    config: Config,
}

/// An open connection. Dropping it says goodbye to the server once pending requests are done.
pub(super) struct Link {
    pub(super) client: Client,
    pub(super) driver: JoinHandle<()>,
    pub(super) connector: MakeRustlsConnect,
}

impl Settings {
    /// `overrides` win over the URL, which wins over a service, which wins over `PG*` variables.
    pub(super) fn resolve(url: &str, overrides: &Parameters) -> Result<Self> {
        let parameters = with_defaults(url::parse(url)?, overrides)?;
        refuse_unsupported(&parameters)?;
        let get = |name: &str| parameters.get(name).map(String::as_str);
        let user = match get("user") {
            Some(user) => user.to_owned(),
            None => whoami::username().map_err(|cause| plan_datafusion_err!("no Postgres user is given: {cause}"))?,
        };
        let dbname = get("dbname").unwrap_or(&user).to_owned();
        let mut shared = driver_config(&parameters)?;
        shared.user(&user).dbname(&dbname);
        let passfile = get("passfile").map(PathBuf::from);
        let passfile = passfile.or_else(|| in_home(".pgpass"));

        let mut hosts = Vec::new();
        for (host, hostaddr, port) in addresses(&parameters)? {
            let mut config = shared.clone();
            config.host(host).port(port);
            if let Some(hostaddr) = hostaddr {
                config.hostaddr(parse("hostaddr", hostaddr)?);
            }
            let is_default_socket = host == default_host();
            let name = if is_default_socket { "localhost" } else { host };
            let wanted = [name, &port.to_string(), &dbname, &user];
            let password = get("password").map(str::to_owned);
            if let Some(password) = password.or_else(|| find_password(passfile.as_ref()?, wanted)) {
                config.password(password);
            }
            let is_socket = host.starts_with('/') && hostaddr.is_none();
            let address = match host {
                _ if is_socket => format!("localhost:{port}"),
                _ if host.contains(':') => format!("[{host}]:{port}"),
                _ => format!("{host}:{port}"),
            };
            hosts.push(Host { address, is_socket, config });
        }
        let timeout = match get("connect_timeout").map(|text| parse("connect_timeout", text)) {
            None => DEFAULT_TIMEOUT,
            Some(Ok(0)) => Duration::MAX,
            Some(seconds) => Duration::from_secs(seconds?),
        };
        let mut without_credentials = parameters.clone();
        without_credentials.retain(|name, _| !CREDENTIALS.contains(&name.as_str()));
        without_credentials.extend([("user".to_owned(), user), ("dbname".to_owned(), dbname.clone())]);
        Ok(Self { hosts, dbname, without_credentials, tls: Tls::new(&parameters)?, timeout })
    }

    /// `host:port` of the first host, which names the server whichever one answers.
    pub(super) fn address(&self) -> &str {
        &self.hosts[0].address
    }

    /// Connects to the first host that accepts.
    pub(super) async fn dial(&self) -> Result<Link> {
        let mut failures = Vec::new();
        for host in &self.hosts {
            let cause = match tokio::time::timeout(self.timeout, self.dial_host(host)).await {
                Ok(Ok(link)) => return Ok(link),
                Ok(Err(cause)) => cause,
                Err(_) => format!("no answer in {} s", self.timeout.as_secs()),
            };
            failures.push(format!("{}: {cause}", host.address));
        }
        exec_err!("cannot connect to Postgres at {}", failures.join("; "))
    }

    async fn dial_host(&self, host: &Host) -> Result<Link, String> {
        let modes = if host.is_socket { &[SslMode::Disable] } else { self.tls.attempts };
        let mut causes = Vec::new();
        for &mode in modes {
            let connector = self.tls.connector.clone();
            let mut config = host.config.clone();
            match config.ssl_mode(mode).connect(connector.clone()).await {
                Ok((client, connection)) => {
                    // The client reports a broken connection, on its next request.
                    let driver = tokio::spawn(async move { drop(connection.await) });
                    return Ok(Link { client, driver, connector });
                }
                Err(error) => {
                    causes.push(explain(&error));
                    // Only a failed handshake or a `pg_hba.conf` rule can depend on encryption.
                    let rule = &SqlState::INVALID_AUTHORIZATION_SPECIFICATION;
                    if error.code().is_some_and(|code| code != rule) {
                        break;
                    }
                }
            }
        }
        causes.dedup();
        Err(causes.join(", then "))
    }
}

fn with_defaults(mut parameters: Parameters, overrides: &Parameters) -> Result<Parameters> {
    parameters.extend(overrides.clone());
    parameters.retain(|_, value| !value.is_empty());
    let mut resolved: Parameters = PARAMETERS
        .iter()
        .filter_map(|(name, variable)| Some((name.to_string(), env::var((*variable)?).ok()?)))
        .filter(|(_, value)| !value.is_empty())
        .collect();
    if let Some(service) = parameters.get("service").or(resolved.get("service")) {
        let service = find_service(service)?;
        resolved.extend(service);
    }
    resolved.extend(parameters);
    Ok(resolved)
}

/// Ignoring these would connect with less protection than was asked for.
fn refuse_unsupported(parameters: &Parameters) -> Result<()> {
    for (name, value) in parameters {
        if matches!((name.as_str(), value.as_str()), ("sslcrl" | "require_auth", _) | ("gssencmode", "require")) {
            return plan_err!("the Postgres connection parameter {name}={value} is not supported");
        }
    }
    Ok(())
}

fn driver_config(parameters: &Parameters) -> Result<Config> {
    let mut keywords = String::from("application_name=cairnflow");
    for (name, value) in parameters {
        if DRIVER_PARAMETERS.contains(&name.as_str()) {
            let value = value.replace('\\', r"\\").replace('\'', r"\'");
            keywords += &format!(" {name}='{value}'");
        }
    }
    let config = keywords.parse();
    config.map_err(|error| exec_datafusion_err!("{}", explain(&error)))
}

/// Each host with its numeric address, if one is given, and its port.
fn addresses(parameters: &Parameters) -> Result<Vec<(&str, Option<&str>, u16)>> {
    let list = |name| match parameters.get(name) {
        Some(list) => list.split(',').collect(),
        None => Vec::new(),
    };
    let (hosts, hostaddrs, ports) = (list("host"), list("hostaddr"), list("port"));
    let count = hosts.len().max(hostaddrs.len()).max(1);
    let fits = |list: &[&str]| list.is_empty() || list.len() == count;
    if !(fits(&hosts) && fits(&hostaddrs) && (fits(&ports) || ports.len() == 1)) {
        return plan_err!("the Postgres host, hostaddr and port lists differ in length");
    }
    fn nth<'a>(list: &[&'a str], index: usize) -> Option<&'a str> {
        let item = list.get(index).or(list.first());
        item.copied().filter(|item| !item.is_empty())
    }
    (0..count)
        .map(|index| {
            let hostaddr = nth(&hostaddrs, index);
            let host = nth(&hosts, index).or(hostaddr).unwrap_or(default_host());
            let port = nth(&ports, index).map_or(Ok(DEFAULT_PORT), |port| parse("port", port))?;
            Ok((host, hostaddr, port))
        })
        .collect()
}

fn default_host() -> &'static str {
    const PACKAGED_SOCKETS: &str = "/var/run/postgresql";
    if !cfg!(unix) {
        "localhost"
    } else if Path::new(PACKAGED_SOCKETS).is_dir() {
        PACKAGED_SOCKETS
    } else {
        "/tmp"
    }
}

fn parse<T: std::str::FromStr>(name: &str, text: &str) -> Result<T> {
    let invalid = |_| plan_datafusion_err!("the Postgres connection parameter {name} is invalid");
    text.parse().map_err(invalid)
}
