//! A batch as a Parquet file, and back.

use bytes::Bytes;
use datafusion::arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use datafusion::arrow::datatypes::{DataType, Field, Float32Type};
use datafusion::common::{Result, internal_datafusion_err};
use datafusion::parquet::arrow::ArrowWriter;
use datafusion::parquet::arrow::arrow_reader::ParquetRecordBatchReaderBuilder;
use datafusion::parquet::arrow::arrow_writer::compute_leaves;
use datafusion::parquet::column::writer::ColumnWriterImpl;
use datafusion::parquet::data_type::FloatType;
use datafusion::parquet::file::properties::{EnabledStatistics, WriterProperties};

/// Factors are given to the writer about this many at a time.
const RUN_VALUES: usize = 4096;

/// Plain and uncompressed: factors do not compress, and trying would cost more than a round of training.
pub(in crate::als) fn encode(batch: &RecordBatch) -> Result<Bytes> {
    let properties =
        WriterProperties::builder().set_dictionary_enabled(false).set_statistics_enabled(EnabledStatistics::None);
    let file = Vec::with_capacity(batch.get_array_memory_size() * 9 / 8);
    let (mut writer, encoders) =
        ArrowWriter::try_new(file, batch.schema(), Some(properties.build()))?.into_serialized_writer()?;
    let (mut group, mut encoders) = (writer.next_row_group()?, encoders.create_column_writers(0)?.into_iter());
    for (field, column) in batch.schema_ref().fields().iter().zip(batch.columns()) {
        let missing = || internal_datafusion_err!("the file has no column for '{}'", field.name());
        if let Some(rows) = equal_rows(field, column) {
            let mut column = group.next_column()?.filter(|_| encoders.next().is_some()).ok_or_else(missing)?;
            write_rows(column.typed(), rows)?;
            column.close()?;
            continue;
        }
        for leaf in compute_leaves(field, column)? {
            let mut encoder = encoders.next().ok_or_else(missing)?;
            encoder.write(&leaf)?;
            encoder.close()?.append_to_row_group(&mut group)?;
        }
    }
    group.close()?;
    Ok(writer.into_inner()?.into())
}

/// The values of a column of equally long lists of floats that cannot be NULL, and that length.
fn equal_rows<'a>(field: &Field, column: &'a ArrayRef) -> Option<(&'a [f32], usize)> {
    let is_whole =
        matches!(field.data_type(), DataType::List(element) if !element.is_nullable() && !field.is_nullable());
    let lists = column.as_list_opt::<i32>().filter(|_| is_whole)?;
    let (values, offsets) = (lists.values().as_primitive_opt::<Float32Type>()?.values(), lists.offsets());
    let length =
        offsets.lengths().next().filter(|&first| first > 0 && offsets.lengths().all(|other| other == first))?;
    Some((&values[offsets[0] as usize..][..length * lists.len()], length))
}

/// Arrow's writer would list the place and the levels of each value, which takes longer than writing it.
fn write_rows(writer: &mut ColumnWriterImpl<'_, FloatType>, (values, length): (&[f32], usize)) -> Result<()> {
    let run = RUN_VALUES.next_multiple_of(length);
    let (defined, repeated): (_, Vec<i16>) =
        (vec![1; run], (0..run).map(|place| (place % length > 0).into()).collect());
    for values in values.chunks(run) {
        writer.write_batch(values, Some(&defined[..values.len()]), Some(&repeated[..values.len()]))?;
    }
    Ok(())
}

/// A file's rows, in one batch if it has any.
pub(in crate::als) fn decode(file: Bytes) -> Result<Vec<RecordBatch>> {
    let reader = ParquetRecordBatchReaderBuilder::try_new(file)?;
    let rows = reader.metadata().file_metadata().num_rows() as usize;
    Ok(reader.with_batch_size(rows.max(1)).build()?.collect::<Result<_, _>>()?)
}
