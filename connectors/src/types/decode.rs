//! Binary values into Arrow arrays.

use std::mem;
use std::sync::Arc;

use datafusion::arrow::array::{
    ArrayRef, BinaryArray, BooleanBuilder, ListArray, NullBufferBuilder, PrimitiveArray, StringArray,
};
use datafusion::arrow::buffer::{NullBuffer, OffsetBuffer};
use datafusion::arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Decimal256Type, Field, Float32Type, Float64Type,
    Int16Type, Int32Type, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, Time64MicrosecondType,
    TimestampMicrosecondType,
};
use datafusion::arrow::error::ArrowError;

use super::wire::{Cursor, Fault, MALFORMED, exactly};
use super::{Column, EPOCH_DAYS, EPOCH_MICROS, MICROS_PER_DAY, Scalar, numeric};

/// Builds one column of a batch, and then of the next.
pub(crate) trait Decoder: Send {
    fn push(&mut self, value: Option<&[u8]>) -> Result<(), Fault>;

    /// Pushes the `width` bytes at every multiple of `stride`, for the price of one virtual call.
    fn push_strided(&mut self, bytes: &[u8], width: usize, stride: usize) -> Result<(), Fault> {
        let mut entries = bytes.chunks(stride);
        entries.try_for_each(|entry| self.push(Some(entry.get(..width).ok_or(MALFORMED)?)))
    }

    fn finish(&mut self) -> Result<ArrayRef, ArrowError>;
}

pub(crate) fn decoder(column: &Column) -> Box<dyn Decoder> {
    let values = scalar_decoder(column.scalar);
    match column.element {
        None => values,
        Some(_) => Box::new(Lists { values, count: 0, ends: Ends::new() }),
    }
}

fn scalar_decoder(scalar: Scalar) -> Box<dyn Decoder> {
    match scalar {
        Scalar::Bool => Box::new(BooleanBuilder::new()),
        Scalar::Int16 => primitives::<Int16Type>(scalar, |b| exactly(b).map(i16::from_be_bytes)),
        Scalar::Int32 => primitives::<Int32Type>(scalar, |b| exactly(b).map(i32::from_be_bytes)),
        Scalar::Int64 => primitives::<Int64Type>(scalar, |b| exactly(b).map(i64::from_be_bytes)),
        // Postgres has one NaN, above every number. Arrow would sort one with its sign bit set first.
        Scalar::Float32 => primitives::<Float32Type>(scalar, |bytes| {
            let value = f32::from_be_bytes(exactly(bytes)?);
            Ok(if value.is_nan() { f32::NAN } else { value })
        }),
        Scalar::Float64 => primitives::<Float64Type>(scalar, |bytes| {
            let value = f64::from_be_bytes(exactly(bytes)?);
            Ok(if value.is_nan() { f64::NAN } else { value })
        }),
        Scalar::Decimal { precision, scale } => match scalar.data_type() {
            DataType::Decimal128(..) => {
                primitives::<Decimal128Type>(scalar, move |b| numeric::decode(b, precision, scale))
            }
            _ => primitives::<Decimal256Type>(scalar, move |b| numeric::decode(b, precision, scale)),
        },
        Scalar::Date => primitives::<Date32Type>(scalar, date),
        Scalar::Time => primitives::<Time64MicrosecondType>(scalar, time),
        Scalar::Timestamp | Scalar::Timestamptz => primitives::<TimestampMicrosecondType>(scalar, timestamp),
        Scalar::Interval => primitives::<IntervalMonthDayNanoType>(scalar, interval),
        Scalar::Bytea | Scalar::Uuid | Scalar::Text | Scalar::TextLike | Scalar::Jsonb | Scalar::Other => {
            Box::new(Strings { scalar, bytes: Vec::new(), ends: Ends::new() })
        }
    }
}

fn date(bytes: &[u8]) -> Result<i32, Fault> {
    match i32::from_be_bytes(exactly(bytes)?) {
        i32::MIN | i32::MAX => Err("an infinite date"),
        days => days.checked_add(EPOCH_DAYS).ok_or(MALFORMED),
    }
}

fn time(bytes: &[u8]) -> Result<i64, Fault> {
    match i64::from_be_bytes(exactly(bytes)?) {
        micros @ 0..MICROS_PER_DAY => Ok(micros),
        _ => Err("the time 24:00:00"),
    }
}

fn timestamp(bytes: &[u8]) -> Result<i64, Fault> {
    match i64::from_be_bytes(exactly(bytes)?) {
        i64::MIN | i64::MAX => Err("an infinite timestamp"),
        micros => (micros.checked_add(EPOCH_MICROS)).ok_or("a timestamp beyond Arrow's range"),
    }
}

fn interval(bytes: &[u8]) -> Result<IntervalMonthDayNano, Fault> {
    let mut cursor = Cursor(bytes);
    let (micros, days, months) = (cursor.i64()?, cursor.i32()?, cursor.i32()?);
    let nanos = micros.checked_mul(1000);
    let nanos = nanos.ok_or("an interval with over 292 years' worth of hours")?;
    Ok(IntervalMonthDayNano::new(months, days, nanos))
}

fn write_uuid(uuid: [u8; 16], out: &mut Vec<u8>) {
    const HEX: &[u8; 16] = b"0123456789abcdef";
    for (index, byte) in uuid.into_iter().enumerate() {
        if matches!(index, 4 | 6 | 8 | 10) {
            out.push(b'-');
        }
        out.extend([HEX[usize::from(byte >> 4)], HEX[usize::from(byte & 15)]]);
    }
}

/// Takes a full buffer, and leaves room for a next batch like it.
fn take_buffer<T>(buffer: &mut Vec<T>) -> Vec<T> {
    // Allocators keep pages for every size that they are asked for, so ask for few sizes.
    let capacity = buffer.len().next_power_of_two();
    let mut full = mem::replace(buffer, Vec::with_capacity(capacity));
    full.shrink_to(capacity);
    full
}

impl Decoder for BooleanBuilder {
    fn push(&mut self, value: Option<&[u8]>) -> Result<(), Fault> {
        self.append_option(value.map(|bytes| bytes != [0]));
        Ok(())
    }

    fn finish(&mut self) -> Result<ArrayRef, ArrowError> {
        Ok(Arc::new(BooleanBuilder::finish(self)))
    }
}

struct Primitives<T: ArrowPrimitiveType, F> {
    data_type: DataType,
    parse: F,
    values: Vec<T::Native>,
    nulls: NullBufferBuilder,
}

fn primitives<T: ArrowPrimitiveType>(
    scalar: Scalar,
    parse: impl Fn(&[u8]) -> Result<T::Native, Fault> + Send + 'static,
) -> Box<dyn Decoder> {
    Box::new(Primitives::<T, _> {
        data_type: scalar.data_type(),
        parse,
        values: Vec::new(),
        nulls: NullBufferBuilder::new(0),
    })
}

impl<T, F> Decoder for Primitives<T, F>
where
    T: ArrowPrimitiveType,
    F: Fn(&[u8]) -> Result<T::Native, Fault> + Send,
{
    #[inline]
    fn push(&mut self, value: Option<&[u8]>) -> Result<(), Fault> {
        let parsed = value.map(&self.parse).transpose()?;
        self.values.push(parsed.unwrap_or_default());
        self.nulls.append(parsed.is_some());
        Ok(())
    }

    fn finish(&mut self) -> Result<ArrayRef, ArrowError> {
        let values = take_buffer(&mut self.values).into();
        let array = PrimitiveArray::<T>::try_new(values, self.nulls.finish())?;
        Ok(Arc::new(array.with_data_type(self.data_type.clone())))
    }
}

/// Where each string or list ends, and which are NULL.
struct Ends {
    offsets: Vec<i32>,
    nulls: NullBufferBuilder,
}

impl Ends {
    fn new() -> Self {
        Self { offsets: vec![0], nulls: NullBufferBuilder::new(0) }
    }

    #[inline]
    fn push(&mut self, end: usize, is_valid: bool) -> Result<(), Fault> {
        let end = i32::try_from(end).map_err(|_| "a value of over 2 GB")?;
        self.offsets.push(end);
        self.nulls.append(is_valid);
        Ok(())
    }

    fn finish(&mut self) -> (OffsetBuffer<i32>, Option<NullBuffer>) {
        let offsets = OffsetBuffer::new(take_buffer(&mut self.offsets).into());
        self.offsets.push(0);
        (offsets, self.nulls.finish())
    }
}

struct Strings {
    scalar: Scalar,
    bytes: Vec<u8>,
    ends: Ends,
}

impl Decoder for Strings {
    fn push(&mut self, value: Option<&[u8]>) -> Result<(), Fault> {
        match value {
            Some(uuid) if self.scalar == Scalar::Uuid => write_uuid(exactly(uuid)?, &mut self.bytes),
            Some(bytes) => self.bytes.extend_from_slice(bytes),
            None => {}
        }
        self.ends.push(self.bytes.len(), value.is_some())
    }

    fn finish(&mut self) -> Result<ArrayRef, ArrowError> {
        let (offsets, nulls) = self.ends.finish();
        let bytes = take_buffer(&mut self.bytes).into();
        Ok(match self.scalar {
            Scalar::Bytea => Arc::new(BinaryArray::try_new(offsets, bytes, nulls)?),
            _ => Arc::new(StringArray::try_new(offsets, bytes, nulls)?),
        })
    }
}

struct Lists {
    values: Box<dyn Decoder>,
    count: usize,
    ends: Ends,
}

impl Lists {
    fn push_elements(&mut self, mut cursor: Cursor<'_>) -> Result<(), Fault> {
        let (dimensions, _has_nulls, _type) = (cursor.i32()?, cursor.i32()?, cursor.i32()?);
        let (length, first_index) = match dimensions {
            0 => return Ok(()),
            1 => (cursor.i32()?, cursor.i32()?),
            _ => return Err("an array of several dimensions"),
        };
        if first_index != 1 {
            return Err("an array whose first index is not 1");
        }
        for _ in 0..length {
            self.values.push(cursor.field()?)?;
            self.count += 1;
        }
        Ok(())
    }
}

impl Decoder for Lists {
    fn push(&mut self, value: Option<&[u8]>) -> Result<(), Fault> {
        if let Some(bytes) = value {
            self.push_elements(Cursor(bytes))?;
        }
        self.ends.push(self.count, value.is_some())
    }

    fn finish(&mut self) -> Result<ArrayRef, ArrowError> {
        self.count = 0;
        let (offsets, nulls) = self.ends.finish();
        let values = self.values.finish()?;
        let field = Arc::new(Field::new_list_field(values.data_type().clone(), true));
        Ok(Arc::new(ListArray::try_new(field, offsets, values, nulls)?))
    }
}
