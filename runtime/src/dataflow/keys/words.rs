//! Narrow values as 64-bit words that sort as the values do, so that one loop serves every type.

use std::sync::Arc;

use datafusion::arrow::array::{Array, ArrayData, ArrayRef, AsArray, BooleanArray, make_array};
use datafusion::arrow::buffer::{Buffer, NullBuffer, ScalarBuffer};
use datafusion::arrow::datatypes::{ArrowNativeType, DataType, Float32Type, Float64Type};
use datafusion::common::Result;

pub(crate) fn fits(data_type: &DataType) -> bool {
    match data_type {
        DataType::Boolean => true,
        DataType::Float16 | DataType::Interval(_) => false,
        other => other.primitive_width().is_some_and(|width| width <= 8),
    }
}

/// The words of an array whose type [`fits`]. Those under NULLs mean nothing.
pub(crate) fn encode(array: &ArrayRef) -> ScalarBuffer<i64> {
    match (array.data_type(), array.data_type().primitive_width()) {
        (DataType::Boolean, _) => array.as_boolean().values().iter().map(i64::from).collect(),
        (DataType::Float32, _) => widen(array, |value: f32| from_float(value.into())),
        (DataType::Float64, _) => widen(array, from_float),
        (DataType::UInt8, _) => widen::<u8>(array, i64::from),
        (DataType::UInt16, _) => widen::<u16>(array, i64::from),
        (DataType::UInt32, _) => widen::<u32>(array, i64::from),
        (DataType::UInt64, _) => widen(array, |value: i64| value ^ i64::MIN),
        (_, Some(1)) => widen::<i8>(array, i64::from),
        (_, Some(2)) => widen::<i16>(array, i64::from),
        (_, Some(4)) => widen::<i32>(array, i64::from),
        _ => values(array),
    }
}

pub(crate) fn decode(words: Vec<i64>, nulls: Option<NullBuffer>, data_type: &DataType) -> Result<ArrayRef> {
    let length = words.len();
    let values = match (data_type, data_type.primitive_width()) {
        (DataType::Boolean, _) => {
            return Ok(Arc::new(BooleanArray::new(words.iter().map(|&word| word != 0).collect(), nulls)));
        }
        (DataType::Float32, _) => narrow(&words, |word| to_float(word) as f32),
        (DataType::Float64, _) => narrow(&words, to_float),
        (DataType::UInt64, _) => narrow(&words, |word| word ^ i64::MIN),
        (_, Some(1)) => narrow(&words, |word| word as i8),
        (_, Some(2)) => narrow(&words, |word| word as i16),
        (_, Some(4)) => narrow(&words, |word| word as i32),
        _ => Buffer::from_vec(words),
    };
    Ok(make_array(ArrayData::builder(data_type.clone()).len(length).add_buffer(values).nulls(nulls).build()?))
}

/// Gives floats one zero and one NaN, which sorts last.
pub(crate) fn canonical(array: &ArrayRef) -> ArrayRef {
    match array.data_type() {
        DataType::Float32 => {
            let floats = array.as_primitive::<Float32Type>();
            Arc::new(floats.unary::<_, Float32Type>(|value| if value.is_nan() { f32::NAN.abs() } else { value + 0.0 }))
        }
        DataType::Float64 => {
            let floats = array.as_primitive::<Float64Type>();
            Arc::new(floats.unary::<_, Float64Type>(|value| if value.is_nan() { f64::NAN.abs() } else { value + 0.0 }))
        }
        _ => array.clone(),
    }
}

/// Whether two words are the same float, as keys would be.
pub(crate) fn same_float(a: i64, b: i64) -> bool {
    let (a, b) = (to_float(a), to_float(b));
    a == b || (a.is_nan() && b.is_nan())
}

fn values<T: ArrowNativeType>(array: &ArrayRef) -> ScalarBuffer<T> {
    let data = array.to_data();
    ScalarBuffer::new(data.buffers()[0].clone(), data.offset(), data.len())
}

fn widen<T: ArrowNativeType>(array: &ArrayRef, to_word: impl Fn(T) -> i64) -> ScalarBuffer<i64> {
    values::<T>(array).iter().map(|&value| to_word(value)).collect()
}

fn narrow<T: ArrowNativeType>(words: &[i64], from_word: impl Fn(i64) -> T) -> Buffer {
    Buffer::from_vec(words.iter().map(|&word| from_word(word)).collect())
}

fn from_float(value: f64) -> i64 {
    reverse_negatives(value.to_bits() as i64)
}

fn to_float(word: i64) -> f64 {
    f64::from_bits(reverse_negatives(word) as u64)
}

/// A float is a sign and a magnitude, so the bits of negative ones sort backwards.
fn reverse_negatives(bits: i64) -> i64 {
    bits ^ ((bits >> 63) & i64::MAX)
}
