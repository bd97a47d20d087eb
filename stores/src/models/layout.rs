//! Where a model's objects are: `models/<name>/manifest-<number>.json` and `models/<name>/<id>/<file>`.

use std::fmt::Write;

use object_store::path::Path;

use crate::{Error, Result, RunId};

/// Every file system allows a name of this many bytes.
const LONGEST_FOLDER_NAME: usize = 240;

pub(crate) const FOLDER: &str = "models";

pub(super) fn root() -> Path {
    Path::from(FOLDER)
}

#[derive(Clone, Debug)]
pub(super) struct ModelFolder {
    pub(super) name: String,
    pub(super) path: Path,
}

impl ModelFolder {
    /// Any byte but `a-z`, `0-9`, `_` and `-` becomes `=xx`, so no name leaves its folder, and names
    /// that differ in case stay apart on every file system.
    pub(super) fn new(name: &str) -> Result<Self> {
        let mut escaped = String::new();
        for byte in name.bytes() {
            match byte {
                b'a'..=b'z' | b'0'..=b'9' | b'_' | b'-' => escaped.push(byte.into()),
                _ => write!(escaped, "={byte:02x}").expect("a string accepts writes"),
            }
        }
        if escaped.is_empty() || escaped.len() > LONGEST_FOLDER_NAME {
            return Err(Error::Invalid(format!(
                "a model's name must have 1 to {LONGEST_FOLDER_NAME} bytes, where any but a-z, 0-9, _ and - count as 3"
            )));
        }
        Ok(Self { name: name.to_owned(), path: root().join(escaped) })
    }

    /// The model whose folder is `path`, if that is a model's folder.
    pub(super) fn at(path: &Path) -> Option<Self> {
        let encoded = path.filename()?.replace('=', "%");
        let name = percent_encoding::percent_decode_str(&encoded).decode_utf8().ok()?;
        Self::new(&name).ok().filter(|folder| folder.path == *path)
    }

    pub(super) fn manifest(&self, number: u64) -> Path {
        self.path.clone().join(format!("manifest-{number}.json"))
    }

    pub(super) fn manifest_number(&self, path: &Path) -> Option<u64> {
        let number = path.filename()?.strip_prefix("manifest-")?.strip_suffix(".json")?.parse().ok()?;
        (number < u64::MAX && self.manifest(number) == *path).then_some(number)
    }

    pub(super) fn data(&self, id: RunId) -> Path {
        self.path.clone().join(id.to_string())
    }

    pub(super) fn file(&self, id: RunId, name: &str) -> Path {
        self.data(id).join(name)
    }

    /// The version that `path` is a data file of, if it is named as we name them.
    pub(super) fn version_of(&self, path: &Path) -> Option<RunId> {
        let id = path.prefix_match(&self.path)?.next()?.as_ref().parse().ok()?;
        let name = path.filename()?;
        (is_part_name(name) && self.file(id, name) == *path).then_some(id)
    }
}

pub(super) fn part_name(table: &str, part: usize) -> String {
    format!("{table}-{part:05}.parquet")
}

pub(super) fn is_part_name(name: &str) -> bool {
    let parts = name.strip_suffix(".parquet").and_then(|stem| stem.split_once('-'));
    parts.is_some_and(|(table, part)| {
        table.bytes().all(|byte| byte.is_ascii_lowercase() || byte == b'_')
            && part.parse().is_ok_and(|part| part_name(table, part) == name)
    })
}
