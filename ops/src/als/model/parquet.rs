//! A batch as a Parquet file, and back.

use bytes::Bytes;
use datafusion::arrow::array::RecordBatch;
use datafusion::common::Result;
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use datafusion::parquet::file::properties::{EnabledStatistics, WriterProperties};

/// Plain and uncompressed: factors do not compress, and trying would cost more than a round of training.
pub(in crate::als) fn encode(batch: &RecordBatch) -> Result<Bytes> {
    let properties =
        WriterProperties::builder().set_dictionary_enabled(false).set_statistics_enabled(EnabledStatistics::None);
    let file = Vec::with_capacity(batch.get_array_memory_size() * 9 / 8);
    let mut writer = ArrowWriter::try_new(file, batch.schema(), Some(properties.build()))?;
    writer.write(batch)?;
    Ok(writer.into_inner()?.into())
}

/// A file's rows, in one batch if it has any.
pub(in crate::als) fn decode(file: Bytes) -> Result<Vec<RecordBatch>> {
    let reader = ParquetRecordBatchReaderBuilder::try_new(file)?;
    let rows = reader.metadata().file_metadata().num_rows() as usize;
    Ok(reader.with_batch_size(rows.max(1)).build()?.collect::<Result<_, _>>()?)
}
