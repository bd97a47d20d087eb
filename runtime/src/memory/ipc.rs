//! Batches as Arrow IPC streams, the form of both spill files and checkpoints.

use bytes::Bytes;
use datafusion::arrow::array::RecordBatch;
use datafusion::arrow::buffer::Buffer;
use datafusion::arrow::datatypes::{Schema, SchemaRef};
use datafusion::arrow::ipc::reader::StreamDecoder;
use datafusion::arrow::ipc::writer::StreamWriter;
use datafusion::common::{Result, exec_datafusion_err};

/// Writes batches, of about `bytes` in all, as one stream.
pub fn encode(schema: &Schema, batches: impl IntoIterator<Item = Result<RecordBatch>>, bytes: usize) -> Result<Bytes> {
    let mut writer = StreamWriter::try_new(Vec::with_capacity(bytes + 4096), schema)?;
    for batch in batches {
        writer.write(&batch?)?;
    }
    Ok(writer.into_inner()?.into())
}

/// Reads a stream's batches, which share its memory.
pub fn decode(bytes: Bytes) -> Result<(SchemaRef, Vec<RecordBatch>)> {
    let (mut decoder, mut buffer, mut batches) = (StreamDecoder::new(), Buffer::from(bytes), Vec::new());
    while !buffer.is_empty() {
        batches.extend(decoder.decode(&mut buffer)?);
    }
    decoder.finish()?;
    Ok((decoder.schema().ok_or_else(|| exec_datafusion_err!("an Arrow stream has no schema"))?, batches))
}
