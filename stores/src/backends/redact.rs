//! Keeps the secrets that URLs carry out of errors, logs and lineage.

use std::ops::Range;

use percent_encoding::percent_decode_str;

const MASK: &str = "***";
/// A query parameter is secret if its name contains one of these.
const SECRET_WORDS: [&str; 9] =
    ["pass", "pwd", "secret", "token", "delegation", "signature", "credential", "key", "auth"];

/// Masks the passwords, tokens and signatures of every URL in `text`.
///
/// The URLs need not be valid, since it is often a mistyped one that ends up in an error.
///
/// ```
/// assert_eq!(
///     cairnflow_stores::redact("LOCATION 'postgresql://ann:pa/ss@db/shop?sslpassword=x&a=1'"),
///     "LOCATION 'postgresql://ann:***@db/shop?sslpassword=***&a=1'",
/// );
/// ```
pub fn redact(text: &str) -> String {
    let mut secrets = Vec::new();
    for (at, separator) in text.match_indices("://") {
        let in_scheme = |c: char| c.is_ascii_alphanumeric() || "+-.:".contains(c);
        let before = text[..at].trim_end_matches(in_scheme);
        let start = at + separator.len();
        let rest = &text[start..];
        let password = password(&text[before.len()..at], rest, before.chars().next_back());
        // The password may hold whatever would otherwise end the URL.
        let resume = password.as_ref().map_or(0, |range| range.end);
        let end = resume + url_length(&rest[resume..], before.chars().next_back());
        let found = password.into_iter().chain(parameters(&rest[..end]));
        secrets.extend(found.map(|range| start + range.start..start + range.end));
    }
    secrets.sort_by_key(|range| range.start);

    let (mut clean, mut copied) = (String::with_capacity(text.len()), 0);
    for secret in secrets {
        if secret.start > copied {
            clean.push_str(&text[copied..secret.start]);
            clean.push_str(MASK);
        }
        copied = copied.max(secret.end);
    }
    clean + &text[copied..]
}

/// How much of `rest` belongs to a URL that followed the character `opener`.
fn url_length(rest: &str, opener: Option<char>) -> usize {
    let word = rest.find(char::is_whitespace).unwrap_or(rest.len());
    match opener {
        Some(quote @ ('\'' | '"' | '`')) => {
            let mut chars = rest.char_indices().peekable();
            while let Some((at, c)) = chars.next() {
                // SQL doubles a quote to escape it; JSON and `Debug` use a backslash.
                let escapes = c == quote || (c == '\\' && quote == '"');
                if escapes && chars.next_if(|&(_, next)| next == quote).is_some() {
                    continue;
                }
                if c == quote {
                    return at;
                }
            }
            word
        }
        Some('(') => rest[..word].rfind(')').unwrap_or(word),
        _ => word,
    }
}

/// The secret before the `@` of a URL. `rest` starts after the `://`.
fn password(scheme: &str, rest: &str, opener: Option<char>) -> Option<Range<usize>> {
    let url = &rest[..url_length(rest, opener)];
    let authority = &url[..url.find(['/', '?', '#']).unwrap_or(url.len())];
    let is_address = |address: &str| match address.rsplit_once(':') {
        Some((_, port)) => port.ends_with(']') || port.parse::<u16>().is_ok(),
        None => true,
    };
    let scheme = scheme.to_ascii_lowercase();
    let is_http = scheme.contains("http");
    let has_files = is_http || scheme.contains("hdfs");
    let Some(colon) = authority.find(':') else {
        // Over HTTP, a user without a password is commonly a token.
        return authority.rfind('@').filter(|_| is_http).map(|at| 0..at);
    };
    let addresses = authority.trim_end_matches([',', '.', ':', ';', ')']);
    let first_at = match authority.rfind('@') {
        Some(at) => at,
        // An `@` is common in the path of a file, but not in the name of a database.
        None if addresses.split(',').all(is_address) && has_files => return None,
        None if addresses.split(',').all(is_address) => url.split('=').next()?.find('@')?,
        // What follows the colon is no port, so it is a password with a `/` or a space in it.
        None => rest.lines().next()?.find('@')?,
    };
    // An unescaped password may hold an `@` too; one in the query or the next URL is not its end.
    let tail = &rest[first_at..];
    let tail = &tail[..url_length(tail, opener)];
    let tail = &tail[..[tail.find('='), tail.find("://")].into_iter().flatten().min().unwrap_or(tail.len())];
    let at = first_at + tail.rfind('@').unwrap_or(0);
    (colon + 1 < at && colon < first_at).then_some(colon + 1..at)
}

/// The values of the secret query parameters of `url`.
fn parameters(url: &str) -> impl Iterator<Item = Range<usize>> {
    url.match_indices(['?', '&', ';']).filter_map(|(at, _)| {
        let pair = url[at + 1..].split('&').next()?;
        let (name, value) = pair.split_once('=')?;
        let start = at + 1 + name.len() + 1;
        let name = percent_decode_str(name).decode_utf8_lossy().to_lowercase();
        let secret = name == "sig" || SECRET_WORDS.iter().any(|word| name.contains(word));
        (secret && !value.is_empty()).then_some(start..start + value.len())
    })
}
