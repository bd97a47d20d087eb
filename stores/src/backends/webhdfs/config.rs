//! Which NameNodes to call, and as whom. The URL's settings come before the environment's.

use std::path::PathBuf;

use url::Url;

/// With these, the pauses add up to about 15 s, which outlasts a usual failover.
const DEFAULT_RETRIES: u32 = 8;

/// Has no `Debug`, since it may hold a token.
#[derive(Clone)]
pub(crate) struct Config {
    /// The `http` or `https` address of each NameNode. Never empty.
    pub(super) namenodes: Vec<Url>,
    pub(super) caller: Caller,
    /// How often every NameNode is tried again after a passing failure.
    pub(super) retries: u32,
}

#[derive(Clone)]
pub(super) enum Caller {
    Anonymous,
    User(String),
    Token(String),
    /// Read for each request, so that another process can renew it.
    TokenFile(PathBuf),
}

impl Config {
    pub(crate) fn new(url: &Url, environment: impl Fn(&str) -> Option<String>) -> Result<Self, String> {
        if url.password().is_some() {
            return Err("WebHDFS takes no password. Put a delegation token in WEBHDFS_DELEGATION_TOKEN".into());
        }
        let login = percent_encoding::percent_decode_str(url.username()).decode_utf8_lossy().into_owned();
        let (mut user, mut token, mut others, mut retries) = (Some(login).filter(|u| !u.is_empty()), None, None, None);
        for (name, value) in url.query_pairs() {
            let slot = match &*name {
                "user.name" => &mut user,
                "delegation" => &mut token,
                "namenodes" => &mut others,
                "retries" => &mut retries,
                _ => return Err("its parameters can be user.name, delegation, namenodes and retries".into()),
            };
            *slot = Some(value.trim().to_owned()).filter(|value| !value.is_empty());
        }

        let caller = (token.map(Caller::Token))
            .or(user.map(Caller::User))
            .or_else(|| environment("WEBHDFS_DELEGATION_TOKEN").map(|token| Caller::Token(token.trim().into())))
            .or_else(|| environment("WEBHDFS_DELEGATION_TOKEN_FILE").map(|file| Caller::TokenFile(file.into())))
            .or_else(|| ["HADOOP_USER_NAME", "USER", "LOGNAME"].into_iter().find_map(&environment).map(Caller::User))
            .unwrap_or(Caller::Anonymous);

        let retries = match retries.or_else(|| environment("WEBHDFS_RETRIES")) {
            Some(text) => text.parse().map_err(|_| format!("the number of retries cannot be '{text}'"))?,
            None => DEFAULT_RETRIES,
        };

        let namenodes = namenodes(url, others, environment("WEBHDFS_NAMENODES"))?;
        Ok(Self { namenodes, caller, retries })
    }
}

/// `clusters` reads `[name=]host:port,host:port[;…]`. The one that has the URL's host, as its name
/// or as a member, applies. So a URL never fails over to another cluster.
fn namenodes(url: &Url, others: Option<String>, clusters: Option<String>) -> Result<Vec<Url>, String> {
    let host = url.host_str().filter(|host| !host.is_empty());
    let host = host.ok_or("it names no NameNode, as webhdfs://namenode:9870/path does")?;
    let parse = |list: &str| list.split(',').map(|node| address(url, node.trim())).collect::<Result<Vec<_>, _>>();
    let first = address(url, &url[url::Position::BeforeHost..url::Position::AfterPort])?;

    let mut members = others.as_deref().map(parse).transpose()?;
    for cluster in clusters.iter().flat_map(|all| all.split(';')).filter(|cluster| !cluster.trim().is_empty()) {
        if members.is_some() {
            break;
        }
        let (name, list) = cluster.split_once('=').unwrap_or(("", cluster));
        let nodes = parse(list).map_err(|why| format!("in WEBHDFS_NAMENODES, {why}"))?;
        if url.port().is_none() && name.trim().eq_ignore_ascii_case(host) {
            return Ok(nodes);
        }
        members = Some(nodes).filter(|nodes| nodes.contains(&first));
    }
    let others = members.into_iter().flatten().filter(|node| *node != first);
    Ok([first.clone()].into_iter().chain(others).collect())
}

fn address(url: &Url, node: &str) -> Result<Url, String> {
    let (scheme, default_port) = if url.scheme() == "swebhdfs" { ("https", 9871) } else { ("http", 9870) };
    let has_port = node.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']'));
    let text = if has_port { format!("{scheme}://{node}") } else { format!("{scheme}://{node}:{default_port}") };
    Url::parse(&text)
        .ok()
        .filter(|_| !node.contains(['/', '@', '?', '#']))
        .ok_or_else(|| "a NameNode is written as host or host:port".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn config(url: &str, environment: &[(&str, &str)]) -> Config {
        let lookup = |name: &str| environment.iter().find(|pair| pair.0 == name).map(|pair| pair.1.to_owned());
        Config::new(&url.parse().unwrap(), lookup).unwrap()
    }

    #[test]
    fn fails_over_within_one_cluster_only() {
        let environment = [("WEBHDFS_NAMENODES", "prod=a,b:1; c:2,d:3")];
        let nodes = |url| config(url, &environment).namenodes.iter().map(Url::as_str).collect::<String>();
        assert_eq!(nodes("webhdfs://prod/x"), "http://a:9870/http://b:1/");
        assert_eq!(nodes("webhdfs://d:3/x"), "http://d:3/http://c:2/");
        assert_eq!(nodes("webhdfs://d:3/x?namenodes=e:80"), "http://d:3/http://e/");
        assert_eq!(nodes("swebhdfs://[::1]/x"), "https://[::1]:9871/");
    }

    #[test]
    fn the_url_names_the_caller_before_the_environment_does() {
        let environment = [("WEBHDFS_DELEGATION_TOKEN", "t\n"), ("HADOOP_USER_NAME", "hadoop"), ("USER", "login")];
        assert!(matches!(config("webhdfs://ann@n", &environment).caller, Caller::User(user) if user == "ann"));
        assert!(matches!(config("webhdfs://n", &environment).caller, Caller::Token(token) if token == "t"));
        assert!(matches!(config("webhdfs://n", &environment[1..]).caller, Caller::User(user) if user == "hadoop"));
    }
}
