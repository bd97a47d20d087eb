//! The blocking file operations, ordered so that a power cut leaves the old file or the new one.

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use object_store::PutPayload;
use parking_lot::Mutex;

use crate::backends::staging;

/// A file that readers cannot see yet. Dropping it removes it.
#[derive(Debug)]
pub(super) struct StagedFile {
    pub(super) file: File,
    path: PathBuf,
    target: PathBuf,
}

impl StagedFile {
    /// Starts an empty file beside `target`, making the folder if need be.
    pub(super) fn create(target: &Path) -> io::Result<Self> {
        let folder = folder_of(target);
        let path = folder.join(staging::new_name());
        // A delete may prune the folder until our file is in it. Each lost race takes another
        // delete, so the bound only stops a path that can never be made, such as a dead link.
        let mut attempts = 1000;
        loop {
            attempts -= 1;
            match make_folder(folder).and_then(|()| File::create_new(&path)) {
                Err(error) if error.kind() == ErrorKind::NotFound && attempts > 0 => {}
                created => {
                    return Ok(Self { file: created?, path, target: target.to_owned() });
                }
            }
        }
    }

    pub(super) fn write_at(&mut self, offset: u64, payload: &PutPayload) -> io::Result<()> {
        self.file.seek(SeekFrom::Start(offset))?;
        payload.iter().try_for_each(|part| self.file.write_all(part))
    }

    /// Makes the file durable and then visible. Without `replace`, an existing target is an error.
    pub(super) fn publish(self, replace: bool) -> io::Result<Metadata> {
        self.file.sync_all()?;
        let metadata = self.file.metadata()?;
        if replace {
            fs::rename(&self.path, &self.target)?;
        } else {
            fs::hard_link(&self.path, &self.target)?;
        }
        let folder = folder_of(&self.target).to_owned();
        drop(self);
        sync_folder(&folder)?;
        Ok(metadata)
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        // Gone already after a rename. Otherwise `remove_stale` has another try.
        let _ = fs::remove_file(&self.path);
    }
}

/// Moves a file. Without `replace`, an existing target is an error.
pub(super) fn rename(from: &Path, to: &Path, replace: bool, root: Option<&Path>) -> io::Result<()> {
    // This makes the folder, and keeps it from being pruned.
    let placeholder = StagedFile::create(to)?;
    if replace { fs::rename(from, to) } else { fs::hard_link(from, to) }?;
    drop(placeholder);
    sync_folder(folder_of(to))?;
    if replace { settle_removal(from, root) } else { remove(from, root) }
}

/// Removes a file for good, and the folders below `root` that this leaves empty.
pub(super) fn remove(path: &Path, root: Option<&Path>) -> io::Result<()> {
    fs::remove_file(path)?;
    settle_removal(path, root)
}

fn settle_removal(path: &Path, root: Option<&Path>) -> io::Result<()> {
    sync_folder(folder_of(path))?;
    if let Some(root) = root {
        let below_root = |folder: &&Path| folder.starts_with(root) && *folder != root;
        for folder in path.ancestors().skip(1).take_while(below_root) {
            if fs::remove_dir(folder).is_err() {
                break;
            }
        }
    }
    Ok(())
}

/// Removes the staged files under `root` that were last written `older_than` ago or earlier.
pub(super) fn remove_stale(root: &Path, older_than: Duration) -> io::Result<u64> {
    let mut removed = 0;
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in unless_gone(fs::read_dir(folder))?.into_iter().flatten() {
            let entry = entry?;
            // This does not follow links, so the walk stays under `root`.
            let Some(metadata) = unless_gone(entry.metadata())? else {
                continue;
            };
            if metadata.is_dir() {
                folders.push(entry.path());
            } else if metadata.is_file()
                && entry.file_name().to_str().is_some_and(staging::is_staged)
                && metadata.modified()?.elapsed().unwrap_or_default() >= older_than
                && unless_gone(remove(&entry.path(), Some(root)))?.is_some()
            {
                removed += 1;
            }
        }
    }
    Ok(removed)
}

fn folder_of(file: &Path) -> &Path {
    file.parent().unwrap_or(file)
}

fn make_folder(folder: &Path) -> io::Result<()> {
    // Without the lock, a put could finish in a folder that another thread has yet to sync.
    static MAKING: Mutex<()> = Mutex::new(());
    let _making = MAKING.lock();
    let missing: Vec<_> = folder.ancestors().take_while(|a| !a.exists()).collect();
    for folder in missing.into_iter().rev() {
        match fs::create_dir(folder) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => sync_folder(folder_of(folder))?,
        }
    }
    Ok(())
}

fn sync_folder(folder: &Path) -> io::Result<()> {
    if !cfg!(unix) {
        return Ok(());
    }
    match unless_gone(File::open(folder).and_then(|folder| folder.sync_all())) {
        // Some network file systems have no such call, and commit each change as it is made.
        Err(e) if matches!(e.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        synced => synced.map(drop),
    }
}

fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
