//! Training on a cluster, with the functions that train on one machine and the same result.
//!
//! The ratings go from the input's partitions to blocks in the store without passing through the
//! driver (`blocking`). The driver holds the factors: for a half-step it rotates and writes the fixed
//! table, and each executor solves its own run of blocks (`solving`).

mod blocking;
mod blocking_tasks;
mod files;
mod solving;

use std::ops::Range;

use async_trait::async_trait;
use cairnflow_runtime::remote::{Crew, Site, Task, Tasks};
use cairnflow_stores::FileRef;
use datafusion::common::Result;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

pub(super) use blocking::block;

use self::files::{BlockFile, FactorFiles, load_blocks, read_column};
use crate::als::model::{ModelWriter, blocks_in_a_seen_part, parquet, seen_batch};

pub(in crate::als) fn with_tasks(tasks: Tasks) -> Tasks {
    blocking_tasks::with_tasks(tasks).with::<solving::Solve>().with::<EncodeSeen>()
}

/// The manifest of the blocks. Only the files that it lists count, whatever other attempts wrote.
pub(super) struct RemoteBlocks {
    crew: Crew,
    user_ids: FileRef,
    by_user: Shared,
    by_item: Shared,
    /// These two are in the blocks of `by_user`. The second is empty if nothing is held out.
    seen: Vec<BlockFile>,
    held_out: Vec<BlockFile>,
    /// The table that the last half-step held fixed, from which the next one starts solving.
    last_fixed: Mutex<Option<FactorFiles>>,
}

/// Blocks, and the run of them that each executor built and so has in its cache.
struct Shared {
    blocks: Vec<BlockFile>,
    shares: Vec<Range<usize>>,
}

impl RemoteBlocks {
    /// As [`ModelWriter::write_seen`].
    pub(super) async fn write_seen(&self, writer: &ModelWriter<'_>) -> Result<Vec<usize>> {
        let ratings = self.seen.iter().map(|block| block.ratings).sum();
        let parts: Vec<_> =
            self.seen.chunks(blocks_in_a_seen_part(self.seen.len(), ratings)).map(<[_]>::to_vec).collect();
        let shares = self.crew.shares(parts.iter().map(|blocks| blocks.iter().map(|block| block.ratings as u64).sum()));
        let task = |share: Range<usize>| EncodeSeen { user_ids: self.user_ids.clone(), parts: parts[share].to_vec() };
        let files = self.crew.run(shares.into_iter().map(task).collect()).await?;
        writer.adopt_seen(self.crew.site().scratch(), files.concat()).await?;
        Ok(parts.iter().map(|blocks| blocks[0].rows.start).collect())
    }
}

/// Writes parts of a model's table of seen items.
#[derive(Serialize, Deserialize)]
struct EncodeSeen {
    user_ids: FileRef,
    parts: Vec<Vec<BlockFile>>,
}

#[async_trait]
impl Task for EncodeSeen {
    const KIND: &'static str = "als.seen";
    type Output = Vec<FileRef>;

    async fn run(self, site: Site) -> Result<Self::Output> {
        let (users, mut files) = (read_column(&site, &self.user_ids).await?, Vec::new());
        let _room = site.shelf().reserve(users.get_buffer_memory_size(), "the ids")?;
        for parts in self.parts.chunks(site.environment().threads().current_num_threads()) {
            let mut encodings = Vec::new();
            for part in parts {
                let (users, (blocks, _)) = (users.clone(), load_blocks(&site, part).await?);
                encodings.push(site.environment().compute(move || parquet::encode(&seen_batch(&users, &blocks.0)?)));
            }
            for encoding in encodings {
                files.push(site.write_bytes(encoding.await?).await?);
            }
        }
        Ok(files)
    }
}
