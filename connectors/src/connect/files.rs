//! libpq's files in the home folder: passwords and services.

use std::path::{Path, PathBuf};
use std::{env, fs};

use datafusion::common::{Result, plan_datafusion_err, plan_err};

use super::url::{Parameters, is_parameter};

pub(super) fn in_home(name: &str) -> Option<PathBuf> {
    env::home_dir().map(|home| home.join(name))
}

/// The password on the first line that matches a host, port, database and user.
pub(super) fn find_password(file: &Path, wanted: [&str; 4]) -> Option<String> {
    #[cfg(unix)]
    {
        use std::os::unix::fs::PermissionsExt;
        if fs::metadata(file).ok()?.permissions().mode() & 0o077 != 0 {
            tracing::warn!("ignoring the password file {}: others can read it, so run chmod 600 on it", file.display());
            return None;
        }
    }
    let text = fs::read_to_string(file).ok()?;
    let mut lines = text.lines().filter(|line| !line.starts_with('#'));
    lines.find_map(|mut line| {
        for wanted in wanted {
            line = match line.strip_prefix("*:") {
                Some(rest) => rest,
                None => match first_field(line) {
                    (field, rest) if field == wanted => rest?,
                    _ => return None,
                },
            };
        }
        Some(first_field(line).0)
    })
}

/// The unescaped text up to the first bare colon, and what follows the colon.
fn first_field(line: &str) -> (String, Option<&str>) {
    let mut field = String::new();
    let mut chars = line.chars();
    while let Some(c) = chars.next() {
        match c {
            ':' => return (field, Some(chars.as_str())),
            '\\' => field.push(chars.next().unwrap_or('\\')),
            c => field.push(c),
        }
    }
    (field, None)
}

/// The parameters under `[name]` in the user's service file.
pub(super) fn find_service(name: &str) -> Result<Parameters> {
    let file = env::var_os("PGSERVICEFILE").map(PathBuf::from);
    let file = file.or_else(|| in_home(".pg_service.conf"));
    let file = file.unwrap_or_default();
    let shown = file.display();
    let text = fs::read_to_string(&file)
        .map_err(|cause| plan_datafusion_err!("cannot read the Postgres service '{name}' from {shown}: {cause}"))?;
    let heading = format!("[{name}]");
    let mut lines = (1..).zip(text.lines().map(str::trim));
    if !lines.any(|(_, line)| line == heading) {
        return plan_err!("{shown} has no Postgres service '{name}'");
    }
    lines
        .take_while(|(_, line)| !line.starts_with('['))
        .filter(|(_, line)| !line.is_empty() && !line.starts_with('#'))
        .map(|(number, line)| match line.split_once('=') {
            Some((key, value)) if is_parameter(key) => Ok((key.to_owned(), value.to_owned())),
            _ => plan_err!("line {number} of {shown} is not a known connection parameter"),
        })
        .collect()
}
