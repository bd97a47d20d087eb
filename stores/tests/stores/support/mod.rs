//! What the tests share.

pub(crate) mod faulty;
pub(crate) mod http;

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, SystemTime};

use cairnflow_stores::{RunId, Store};
use tempfile::TempDir;

pub(crate) const DAY: Duration = Duration::from_secs(24 * 3600);

fn test_name() -> String {
    std::thread::current().name().expect("tests run on named threads").to_owned()
}

/// The variable's value. Without one, says that the test is skipped.
pub(crate) fn setting_or_skip(name: &str) -> Option<String> {
    let value = std::env::var(name).ok().filter(|value| !value.is_empty());
    if value.is_none() {
        // Unlike `eprintln!`, this is shown for a test that passes.
        std::io::stderr().write_all(format!("skipped {}: {name} is not set\n", test_name()).as_bytes()).unwrap();
    }
    value
}

/// A new folder on the server that the variable names. CI must have every server.
fn folder_on(variable: &str) -> Option<String> {
    let url = setting_or_skip(variable);
    assert!(url.is_some() || std::env::var("CI").as_deref() != Ok("true"), "CI must set {variable}");
    url.map(|url| format!("{}/{}", url.trim_end_matches('/'), RunId::generate()))
}

pub(crate) fn s3_folder() -> Option<String> {
    folder_on("CAIRNFLOW_TEST_S3_URL")
}

pub(crate) fn hdfs_folder() -> Option<String> {
    folder_on("CAIRNFLOW_TEST_HDFS_URL")
}

/// Runs the calling test again, in a process with these variables, and returns whether this is that process.
/// The child's requests reach the parent's mocks, since the parent waits without blocking.
pub(crate) async fn in_child_with(variables: &[(&str, &str)]) -> bool {
    const MARK: &str = "CAIRNFLOW_TEST_CHILD";
    if std::env::var_os(MARK).is_some() {
        return true;
    }
    let mut command = Command::new(std::env::current_exe().unwrap());
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("AWS_")) {
        command.env_remove(name);
    }
    command.env("AWS_CONFIG_FILE", "/dev/null").env("AWS_SHARED_CREDENTIALS_FILE", "/dev/null");
    command.args(["--exact", &test_name()]).env(MARK, "1").envs(variables.iter().copied());
    let output = tokio::process::Command::from(command).output().await.unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success() && report.contains("1 passed"), "{report}");
    false
}

pub(crate) fn local_store() -> (TempDir, Store) {
    let folder = TempDir::new().unwrap();
    let store = Store::open(folder.path().to_str().unwrap()).unwrap();
    (folder, store)
}

/// Every file under `folder`, hidden ones too, in order.
pub(crate) fn files_under(folder: &Path) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> =
        paths.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect();
    files.sort();
    files
}

/// The one file under `folder` whose path contains `part`.
pub(crate) fn file_named(folder: &Path, part: &str) -> PathBuf {
    let mut files = files_under(folder);
    files.retain(|file| file.strip_prefix(folder).unwrap().to_str().unwrap().contains(part));
    assert_eq!(files.len(), 1, "{part} in {files:?}");
    files.remove(0)
}

/// Makes every file under `folder` look as if it was written `age` ago.
pub(crate) fn backdate(folder: &Path, age: Duration) {
    for file in files_under(folder) {
        File::options().write(true).open(file).unwrap().set_modified(SystemTime::now() - age).unwrap();
    }
}

pub(crate) fn plant(file: &Path) {
    fs::create_dir_all(file.parent().unwrap()).unwrap();
    fs::write(file, "someone else's").unwrap();
}

pub(crate) fn flip_last_byte(file: &Path) {
    let mut bytes = fs::read(file).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(file, bytes).unwrap();
}

/// Rewrites a document as a later release would have written it.
pub(crate) fn make_newer_format(file: &Path) {
    let text = fs::read_to_string(file).unwrap();
    let rest = text.split_once(',').unwrap().1.replacen(r#""format_version": 1"#, r#""format_version": 2"#, 1);
    let checksum = xxhash_rust::xxh3::xxh3_128(rest.as_bytes());
    fs::write(file, format!(r#"{{"checksum":"{checksum:032x}",{rest}"#)).unwrap();
}

#[track_caller]
pub(crate) fn assert_mentions(text: impl ToString, part: &str) {
    let text = text.to_string();
    assert!(text.contains(part), "'{part}' is not in: {text}");
}
