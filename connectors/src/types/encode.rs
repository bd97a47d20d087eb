//! Arrow arrays into binary values.

use bytes::BufMut;
use datafusion::arrow::array::{Array, AsArray};
use datafusion::arrow::datatypes::{
    ArrowPrimitiveType, DataType, Date32Type, Decimal128Type, Decimal256Type, Float32Type, Float64Type, Int16Type,
    Int32Type, Int64Type, IntervalMonthDayNano, IntervalMonthDayNanoType, Time64MicrosecondType,
    TimestampMicrosecondType,
};
use tokio_postgres::types::Type;

use super::wire::Fault;
use super::{Column, EPOCH_DAYS, EPOCH_MICROS, Scalar, numeric};
use crate::sql::whole_micros;

const JSONB_VERSION: u8 = 1;
const OUT_OF_RANGE: Fault = "a date or time outside the range of Postgres";

/// Appends the value at an index, behind its length.
pub(crate) type Encoder<'a> = Box<dyn Fn(usize, &mut Vec<u8>) -> Result<(), Fault> + 'a>;

/// `array` must have the column's Arrow type.
pub(crate) fn encoder<'a>(column: &Column, array: &'a dyn Array) -> Encoder<'a> {
    let element_type = match (&column.element, column.scalar) {
        (None, scalar) => return scalar_encoder(scalar, array),
        (Some(_), Scalar::Other) => Type::TEXT.oid(),
        (Some(element), _) => element.oid(),
    };
    let lists = array.as_list::<i32>();
    let element = scalar_encoder(column.scalar, lists.values());
    framed(array, move |row, out| {
        let (start, end) = (lists.offsets()[row], lists.offsets()[row + 1]);
        let (dimensions, may_have_nulls, first_index) = (1, 1, 1);
        out.put_i32(dimensions);
        out.put_i32(may_have_nulls);
        out.put_u32(element_type);
        out.put_i32(end - start);
        out.put_i32(first_index);
        (start..end).try_for_each(|index| element(index as usize, out))
    })
}

fn scalar_encoder(scalar: Scalar, array: &dyn Array) -> Encoder<'_> {
    match scalar {
        Scalar::Bool => {
            let values = array.as_boolean();
            fixed(array, |row| Ok([u8::from(values.value(row))]))
        }
        Scalar::Int16 => primitive::<Int16Type, _>(array, |n| Ok(n.to_be_bytes())),
        Scalar::Int32 => primitive::<Int32Type, _>(array, |n| Ok(n.to_be_bytes())),
        Scalar::Int64 => primitive::<Int64Type, _>(array, |n| Ok(n.to_be_bytes())),
        Scalar::Float32 => primitive::<Float32Type, _>(array, |n| Ok(n.to_be_bytes())),
        Scalar::Float64 => primitive::<Float64Type, _>(array, |n| Ok(n.to_be_bytes())),
        Scalar::Decimal { scale, .. } => framed(array, move |row, out| {
            let unscaled = match array.data_type() {
                DataType::Decimal128(..) => {
                    let values = array.as_primitive::<Decimal128Type>();
                    values.value(row).to_string()
                }
                _ => {
                    let values = array.as_primitive::<Decimal256Type>();
                    values.value(row).to_string()
                }
            };
            numeric::encode(&unscaled, scale.unsigned_abs(), out);
            Ok(())
        }),
        // The smallest value would be taken for minus infinity.
        Scalar::Date => primitive::<Date32Type, _>(array, |days| {
            let days = days.checked_sub(EPOCH_DAYS).filter(|&n| n != i32::MIN);
            days.map(i32::to_be_bytes).ok_or(OUT_OF_RANGE)
        }),
        Scalar::Timestamp | Scalar::Timestamptz => primitive::<TimestampMicrosecondType, _>(array, |micros| {
            let micros = micros.checked_sub(EPOCH_MICROS).filter(|&n| n != i64::MIN);
            micros.map(i64::to_be_bytes).ok_or(OUT_OF_RANGE)
        }),
        Scalar::Time => primitive::<Time64MicrosecondType, _>(array, |n| Ok(n.to_be_bytes())),
        Scalar::Interval => primitive::<IntervalMonthDayNanoType, _>(array, interval),
        Scalar::Uuid => {
            let values = array.as_string::<i32>();
            fixed(array, |row| uuid(values.value(row)))
        }
        Scalar::Bytea => {
            let values = array.as_binary::<i32>();
            framed(array, |row, out| {
                out.put_slice(values.value(row));
                Ok(())
            })
        }
        Scalar::Text | Scalar::TextLike | Scalar::Jsonb | Scalar::Other => {
            let values = array.as_string::<i32>();
            framed(array, move |row, out| {
                if scalar == Scalar::Jsonb {
                    out.put_u8(JSONB_VERSION);
                }
                out.put_slice(values.value(row).as_bytes());
                Ok(())
            })
        }
    }
}

fn interval(interval: IntervalMonthDayNano) -> Result<[u8; 16], Fault> {
    let micros = whole_micros(interval.nanoseconds);
    let mut bytes = [0; 16];
    let mut out = &mut bytes[..];
    out.put_i64(micros.ok_or("an interval finer than a microsecond")?);
    out.put_i32(interval.days);
    out.put_i32(interval.months);
    Ok(bytes)
}

fn uuid(text: &str) -> Result<[u8; 16], Fault> {
    let hex = text.replace('-', "");
    let is_hex = hex.len() == 32 && hex.bytes().all(|byte| byte.is_ascii_hexdigit());
    let uuid = u128::from_str_radix(&hex, 16).ok().filter(|_| is_hex);
    uuid.map(u128::to_be_bytes).ok_or("text that is not a UUID")
}

fn primitive<'a, T: ArrowPrimitiveType, const N: usize>(
    array: &'a dyn Array,
    convert: impl Fn(T::Native) -> Result<[u8; N], Fault> + 'a,
) -> Encoder<'a> {
    let values = array.as_primitive::<T>();
    fixed(array, move |row| convert(values.value(row)))
}

fn fixed<'a, const N: usize>(
    array: &'a dyn Array,
    value: impl Fn(usize) -> Result<[u8; N], Fault> + 'a,
) -> Encoder<'a> {
    framed(array, move |row, out| value(row).map(|bytes| out.put_slice(&bytes)))
}

/// Adds the length, and NULL, to a function that writes a value.
fn framed<'a>(array: &'a dyn Array, write: impl Fn(usize, &mut Vec<u8>) -> Result<(), Fault> + 'a) -> Encoder<'a> {
    let nulls = array.nulls();
    Box::new(move |row, out| {
        out.put_i32(-1);
        if nulls.is_none_or(|nulls| nulls.is_valid(row)) {
            let start = out.len();
            write(row, out)?;
            let length = i32::try_from(out.len() - start).map_err(|_| "a value of over 2 GB")?;
            out[start - 4..start].copy_from_slice(&length.to_be_bytes());
        }
        Ok(())
    })
}
