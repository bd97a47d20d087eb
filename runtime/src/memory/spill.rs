//! Temporary files that hold many spilled batches each.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom, Write};
use std::sync::Arc;

use bytes::Bytes;
use datafusion::common::{Result, exec_datafusion_err};
use datafusion::execution::disk_manager::DiskManager;
use datafusion::execution::spill_file::{SpillFile, SpillWriter};
use parking_lot::Mutex;

/// A file is deleted with its last extent, so smaller files give disk back sooner.
const FILE_BYTES: u64 = 128 << 20;

/// Appends to one file after another. Threads that write at once each have their own.
pub(super) struct Spiller {
    disk: Arc<DiskManager>,
    idle: Mutex<Vec<OpenFile>>,
}

struct OpenFile {
    file: Arc<dyn SpillFile>,
    writer: Box<dyn SpillWriter>,
    length: u64,
}

/// Some spilled bytes.
#[derive(Clone)]
pub(super) struct Extent {
    file: Arc<dyn SpillFile>,
    offset: u64,
    length: usize,
}

impl Spiller {
    pub(super) fn new(disk: Arc<DiskManager>) -> Self {
        Self { disk, idle: Mutex::default() }
    }

    pub(super) fn write(&self, bytes: &[u8]) -> Result<Extent> {
        // Taken out so that a failed write, whose length is unknown, retires the file.
        let idle = self.idle.lock().pop();
        let mut open = match idle.filter(|open| open.length < FILE_BYTES) {
            Some(open) => open,
            None => {
                let file = self.disk.create_tmp_file("a loop's data")?;
                OpenFile { writer: file.open_writer()?, file, length: 0 }
            }
        };
        let written = open.writer.write_all(bytes).and_then(|()| open.writer.flush());
        written.map_err(|error| exec_datafusion_err!("cannot spill to the temporary folder (see TMPDIR): {error}"))?;
        let extent = Extent { file: open.file.clone(), offset: open.length, length: bytes.len() };
        open.length += bytes.len() as u64;
        self.idle.lock().push(open);
        Ok(extent)
    }
}

impl Extent {
    pub(super) fn read(&self) -> Result<Bytes> {
        let path = self.file.path().ok_or_else(|| exec_datafusion_err!("loops can spill only to local files"))?;
        let mut file = File::open(path)?;
        file.seek(SeekFrom::Start(self.offset))?;
        // Unlike `read_exact`, this does not zero the memory first.
        let mut bytes = Vec::with_capacity(self.length);
        if file.take(self.length as u64).read_to_end(&mut bytes)? < self.length {
            return Err(exec_datafusion_err!("the spill file {} has been cut short", path.display()));
        }
        Ok(bytes.into())
    }
}
