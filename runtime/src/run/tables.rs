//! Moving tables to and from a checkpoint's files, a few megabytes at a time.

use bytes::Bytes;
use cairnflow_stores::{RunId, RunWriter, StoredTable};
use datafusion::common::{Result, exec_err};
use futures::{StreamExt, TryStreamExt, stream};
use tokio_util::sync::CancellationToken;

use crate::memory::take_bytes;
use crate::{LoopContext, NamedRows, Table, Tables, external, ipc};

const FILE_BYTES: usize = 8 << 20;
const FILES_IN_FLIGHT: usize = 3;

/// Writes each table as at least one file. Once `abandon` is cancelled it begins no more.
pub(super) async fn write(
    tables: Vec<NamedRows>,
    writer: &RunWriter,
    abandon: &CancellationToken,
) -> Result<Vec<StoredTable>> {
    let mut stored = Vec::new();
    for table in tables {
        let name = table.name.clone();
        let files = stream::try_unfold(Some(table), |table| async {
            let Some(table) = table.filter(|_| !abandon.is_cancelled()) else { return Ok(None) };
            tokio::task::spawn_blocking(|| next_file(table)).await.map_err(external)?.map(Some)
        })
        .boxed();
        let writes = files.map_ok(|bytes| async { writer.write_file(bytes).await.map_err(external) });
        stored.push(StoredTable { name, files: writes.try_buffered(FILES_IN_FLIGHT).try_collect().await? });
    }
    if abandon.is_cancelled() { exec_err!("the run ended first") } else { Ok(stored) }
}

pub(super) fn size(tables: &[StoredTable]) -> usize {
    tables.iter().flat_map(|table| &table.files).map(|file| file.size as usize).sum()
}

/// Encodes a file's worth of rows, and hands the table back if it may have more.
fn next_file(mut table: NamedRows) -> Result<(Bytes, Option<NamedRows>)> {
    let (batches, bytes) = take_bytes(&mut table.batches, FILE_BYTES)?;
    Ok((ipc::encode(&table.schema, batches.into_iter().map(Ok), bytes)?, (bytes >= FILE_BYTES).then_some(table)))
}

/// Reads tables onto the loop's shelf.
pub(super) async fn read(run: RunId, stored: &[StoredTable], context: &LoopContext) -> Result<Tables> {
    let (checkpoints, mut tables) = (context.environment.store().checkpoints(), Tables::default());
    for StoredTable { name, files } in stored {
        let mut files = stream::iter(files).map(|file| checkpoints.read(run, file)).buffered(FILES_IN_FLIGHT);
        while let Some(bytes) = files.try_next().await.map_err(external)? {
            let (schema, batches) = ipc::decode(bytes)?;
            let table = tables.0.entry(name.clone()).or_insert_with(|| Table::new(schema));
            batches.into_iter().try_for_each(|batch| table.push(context.shelf(), batch))?;
        }
    }
    Ok(tables)
}
