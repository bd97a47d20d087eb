//! `numeric` on the wire: a header, then digits in base 10,000 from the most significant.

use bytes::BufMut;
use datafusion::arrow::array::ArrowNativeTypeOp;

use super::wire::{Cursor, Fault, MALFORMED};

const POSITIVE: i16 = 0;
const NEGATIVE: i16 = 0x4000;
const POWERS_OF_TEN: [u16; 5] = [1, 10, 100, 1000, 10_000];

/// The number times ten to the power of `scale`.
#[inline]
pub(super) fn decode<N: ArrowNativeTypeOp>(bytes: &[u8], precision: u8, scale: i8) -> Result<N, Fault> {
    const TOO_LONG: Fault = "a number with more digits than its Arrow type has";
    let mut cursor = Cursor(bytes);
    let (count, weight, sign) = (cursor.i16()?, cursor.i16()?, cursor.i16()?);
    let _shown_scale = cursor.i16()?;
    if sign != POSITIVE && sign != NEGATIVE {
        return Err("NaN or an infinite number");
    }
    let small = |n: u16| N::usize_as(n.into());
    let mut value = N::ZERO;
    // The power of ten by which the last digit read counts in the result.
    let mut exponent = 4 * (i32::from(weight) + 1) + i32::from(scale);
    for _ in 0..count {
        let digit = cursor.i16()? as u16;
        exponent -= 4;
        if digit >= 10_000 {
            return Err(MALFORMED);
        }
        // Past this check nothing can overflow.
        let length = digit.checked_ilog10().map(|log| log as i32 + 1);
        if length.is_some_and(|length| length + exponent > i32::from(precision)) {
            return Err(TOO_LONG);
        }
        let cut = (-exponent).clamp(0, 4) as usize;
        let kept = digit / POWERS_OF_TEN[cut];
        if kept * POWERS_OF_TEN[cut] != digit {
            return Err(TOO_LONG);
        }
        let shifted = value.mul_wrapping(small(POWERS_OF_TEN[4 - cut]));
        value = shifted.add_wrapping(small(kept));
    }
    if exponent > 0 {
        value = value.mul_wrapping(small(10).pow_wrapping(exponent as u32));
    }
    Ok(if sign == NEGATIVE { value.neg_wrapping() } else { value })
}

/// Writes `unscaled`, an integer in decimal digits, over ten to the power of `scale`.
pub(super) fn encode(unscaled: &str, scale: u8, out: &mut Vec<u8>) {
    let scale = usize::from(scale);
    let digits = unscaled.trim_start_matches('-');
    // Zeros on both sides put the decimal point between two groups of four.
    let padding = scale.next_multiple_of(4) - scale;
    let width = (digits.len() + padding).next_multiple_of(4);
    let padded = format!("{:0>width$}", format!("{digits}{}", "0".repeat(padding)));
    let groups = (width / 4) as i16;
    let significant = digits.trim_end_matches('0').len();
    // A column with a scale applies its own. One without would keep our trailing zeros.
    let shown_scale = match significant {
        0 => 0,
        _ => scale.saturating_sub(digits.len() - significant),
    };
    out.put_i16(groups);
    out.put_i16(groups - 1 - scale.div_ceil(4) as i16);
    out.put_i16(if digits == unscaled { POSITIVE } else { NEGATIVE });
    out.put_i16(shown_scale as i16);
    for group in padded.as_bytes().chunks(4) {
        let digits = group.iter().map(|digit| i16::from(digit - b'0'));
        out.put_i16(digits.fold(0, |group, digit| group * 10 + digit));
    }
}
