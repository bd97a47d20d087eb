//! libpq's two spellings of a connection string: URLs and `keyword=value` lists.
//!
//! No error here quotes its input. A malformed string is one whose password cannot be located.

use std::collections::BTreeMap;
use std::ops::Range;

use datafusion::common::{Result, plan_datafusion_err, plan_err};
use percent_encoding::percent_decode_str;

/// Connection parameters by their libpq names. They may hold a password.
pub(crate) type Parameters = BTreeMap<String, String>;

/// Every parameter, with the environment variable that supplies its default.
pub(super) const PARAMETERS: &[(&str, Option<&str>)] = &[
    ("application_name", Some("PGAPPNAME")),
    ("channel_binding", Some("PGCHANNELBINDING")),
    ("connect_timeout", Some("PGCONNECT_TIMEOUT")),
    ("dbname", Some("PGDATABASE")),
    ("gssencmode", Some("PGGSSENCMODE")),
    ("host", Some("PGHOST")),
    ("hostaddr", Some("PGHOSTADDR")),
    ("keepalives", None),
    ("keepalives_idle", None),
    ("keepalives_interval", None),
    ("options", Some("PGOPTIONS")),
    ("passfile", Some("PGPASSFILE")),
    ("password", Some("PGPASSWORD")),
    ("port", Some("PGPORT")),
    ("require_auth", Some("PGREQUIREAUTH")),
    ("service", Some("PGSERVICE")),
    ("sslcert", Some("PGSSLCERT")),
    ("sslcrl", Some("PGSSLCRL")),
    ("sslkey", Some("PGSSLKEY")),
    ("sslmode", Some("PGSSLMODE")),
    ("sslrootcert", Some("PGSSLROOTCERT")),
    ("target_session_attrs", Some("PGTARGETSESSIONATTRS")),
    ("user", Some("PGUSER")),
];

const JDBC_PARAMETERS: &[&str] = &["applicationname", "currentschema", "ssl"];
const MASK: &str = "***";

pub(crate) fn is_parameter(name: &str) -> bool {
    PARAMETERS.iter().any(|(known, _)| *known == name)
}

fn is_known(name: &str) -> bool {
    is_parameter(name) || JDBC_PARAMETERS.contains(&name)
}

/// Replaces the password in a connection string with `***`.
///
/// The values of unknown parameters are masked too, and so is all of a string that does not parse.
pub fn redact(url: &str) -> String {
    let Ok(items) = split(url) else {
        return match scheme(url) {
            Some(scheme) => format!("{scheme}://{MASK}"),
            None if url.contains(['=', '@']) => MASK.to_owned(),
            None => url.to_owned(),
        };
    };
    let mut redacted = url.to_owned();
    for Item { name, span, .. } in items.into_iter().rev() {
        if name == "password" || !is_known(&name) {
            redacted.replace_range(span, MASK);
        }
    }
    redacted
}

pub(super) fn parse(url: &str) -> Result<Parameters> {
    let is_jdbc = scheme(url) == Some("jdbc:postgresql");
    if !is_jdbc && !matches!(scheme(url), None | Some("postgres" | "postgresql")) {
        return plan_err!("a Postgres URL starts with postgresql://");
    }
    let mut parameters = Parameters::new();
    let mut search_path = None;
    for Item { name, value, .. } in split(url)? {
        match name.as_str() {
            "ssl" if value == "true" => {
                let mode = if is_jdbc { "verify-full" } else { "require" };
                parameters.entry("sslmode".into()).or_insert(mode.into());
            }
            "ssl" if value == "false" => {}
            "applicationname" => drop(parameters.insert("application_name".into(), value)),
            "currentschema" => search_path = Some(value),
            _ if is_parameter(&name) => drop(parameters.insert(name, value)),
            _ => return plan_err!("unknown Postgres connection parameter '{name}'"),
        }
    }
    if let Some(path) = search_path {
        let path = path.replace('\\', r"\\").replace(' ', r"\ ");
        *parameters.entry("options".into()).or_default() += &format!(" -c search_path={path}");
    }
    Ok(parameters)
}

/// A parameter, and where its value stands in the string.
struct Item {
    name: String,
    value: String,
    span: Range<usize>,
}

fn scheme(url: &str) -> Option<&str> {
    let (scheme, _) = url.split_once("://")?;
    let is_scheme = |c: char| c.is_ascii_alphanumeric() || ":+-".contains(c);
    scheme.chars().all(is_scheme).then_some(scheme)
}

fn split(url: &str) -> Result<Vec<Item>> {
    let items = match scheme(url) {
        Some(scheme) => split_url(url, &url[scheme.len() + 3..]),
        None => split_keywords(url),
    };
    items.ok_or_else(|| {
        plan_datafusion_err!(
            "malformed Postgres connection string: expected postgresql://user:password@host:port/\
             database?name=value, with any of / ? & @ % inside a part percent-encoded"
        )
    })
}

/// Where `part`, a slice of `whole`, stands in it.
fn span(whole: &str, part: &str) -> Range<usize> {
    let start = part.as_ptr().addr() - whole.as_ptr().addr();
    start..start + part.len()
}

fn decode(text: &str) -> Option<String> {
    Some(percent_decode_str(text).decode_utf8().ok()?.into_owned())
}

fn split_url(url: &str, mut rest: &str) -> Option<Vec<Item>> {
    let item =
        |name: &str, raw: &str| Some(Item { name: name.to_lowercase(), value: decode(raw)?, span: span(url, raw) });
    let mut items = Vec::new();
    if let Some(at) = rest.split('/').next()?.rfind('@') {
        let credentials = &rest[..at];
        rest = &rest[at + 1..];
        // The `@` may as well belong to a password in the query.
        if credentials.contains('?') && credentials.contains('=') {
            return None;
        }
        items.push(item("user", credentials.split(':').next()?)?);
        if let Some((_, password)) = credentials.split_once(':') {
            items.push(item("password", password)?);
        }
    }
    let (address, query) = rest.split_once('?').unwrap_or((rest, ""));
    // An `@` here means that a password holds a bare `/`, and would pass for a port and a database.
    if address.contains('@') {
        return None;
    }
    let authority = address.split('/').next()?;
    let (hosts, ports) = split_hosts(authority)?;
    for (name, value) in [("host", hosts), ("port", ports)] {
        items.push(Item { value, ..item(name, authority)? });
    }
    if let Some((_, database)) = address.split_once('/') {
        items.push(item("dbname", database)?);
    }
    for pair in query.split('&').filter(|pair| !pair.is_empty()) {
        let (name, value) = pair.split_once('=').filter(|(name, _)| is_word(name))?;
        items.push(item(name, value)?);
    }
    // Likewise, an unknown name before an `@` may be a piece of a password.
    if query.contains('@') && !items.iter().all(|item| is_known(&item.name)) {
        return None;
    }
    Some(items)
}

fn is_word(name: &str) -> bool {
    !name.is_empty() && name.chars().all(|c| c.is_ascii_alphanumeric() || c == '_')
}

/// Turns `a:1,[::1]` into the lists `a,::1` and `1,`.
fn split_hosts(authority: &str) -> Option<(String, String)> {
    let (mut hosts, mut ports) = (Vec::new(), Vec::new());
    for address in authority.split(',') {
        let (host, port) = match address.strip_prefix('[') {
            Some(bracketed) => bracketed.split_once(']')?,
            None => address.split_at(address.find(':').unwrap_or(address.len())),
        };
        let port = port.strip_prefix(':').unwrap_or(port);
        if !port.is_empty() {
            port.parse::<u16>().ok()?;
        }
        hosts.push(decode(host)?);
        ports.push(port);
    }
    if ports.iter().all(|port| port.is_empty()) {
        ports.clear();
    }
    Some((hosts.join(","), ports.join(",")))
}

fn split_keywords(text: &str) -> Option<Vec<Item>> {
    let mut items = Vec::new();
    let mut rest = text.trim_start();
    while !rest.is_empty() {
        let (name, raw) = rest.split_once('=')?;
        let (name, raw) = (name.trim_end(), raw.trim_start());
        let quoted = raw.starts_with('\'');
        let mut chars = raw[usize::from(quoted)..].chars();
        let mut value = String::new();
        let length = loop {
            let position = raw.len() - chars.as_str().len();
            match chars.next() {
                Some('\\') => value.push(chars.next()?),
                Some('\'') if quoted => break position + 1,
                Some(c) if quoted || !c.is_whitespace() => value.push(c),
                None if quoted => return None,
                _ => break position,
            }
        };
        items.push(Item { name: is_word(name).then(|| name.to_lowercase())?, value, span: span(text, &raw[..length]) });
        rest = raw[length..].trim_start();
    }
    Some(items)
}
