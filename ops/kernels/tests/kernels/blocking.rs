use std::collections::BTreeMap;

use cairnflow_kernels::blocking::{Duplicates, Layout, OwnedBlock, Triple};
use proptest::prelude::*;

proptest! {
    #![proptest_config(crate::seeded(64))]

    #[test]
    fn a_block_holds_each_pair_sorted_whatever_the_order(ratings in prop::collection::vec((0..9_u32, 0..9_u32, -3..6_i8), 0..200)) {
        let triples: Vec<Triple> = ratings.iter().map(|&(row, column, value)| [row, column, f32::from(value).to_bits()]).collect();
        let reversed: Vec<Triple> = triples.iter().rev().copied().collect();
        let (front, back) = reversed.split_at(reversed.len() / 3);
        let kept = OwnedBlock::build(0..9, &[&triples], Duplicates::Keep);
        prop_assert_eq!(&kept, &OwnedBlock::build(0..9, &[front, back], Duplicates::Keep));
        prop_assert_eq!(kept.values.len(), ratings.len());

        let mut sums = BTreeMap::new();
        ratings.iter().for_each(|&(row, column, value)| *sums.entry((row, column)).or_insert(0.0) += f32::from(value));
        let mut swapped = Vec::new();
        OwnedBlock::build(0..9, &[&triples], Duplicates::Add).view().transpose_into(0, &mut swapped);
        let added: Vec<_> = swapped.iter().map(|&[column, row, bits]| ((row, column), f32::from_bits(bits))).collect();
        prop_assert_eq!(added, sums.into_iter().collect::<Vec<_>>());
    }
}

#[test]
fn a_layout_covers_every_row_once_past_two_to_the_31_ratings() {
    let counts: Vec<u64> = (0..5000).map(|row| if row % 7 == 0 { 0 } else { 3_000_000 }).collect();
    let layout = Layout::new(&counts);
    assert!(layout.blocks().len() <= 1025);
    assert!(layout.blocks().iter().cloned().flatten().eq(0..counts.len()));

    let pieces = layout.deal(&(0..5000).map(|row| [row, 0, 0]).collect::<Vec<_>>());
    for (piece, rows) in pieces.iter().zip(layout.blocks()) {
        assert!(piece.iter().map(|triple| triple[0] as usize).eq(rows.clone()));
    }
    let _offsets_have_64_bits: &[i64] = &OwnedBlock::default().offsets;
    assert!(cairnflow_kernels::Factors::bytes_for(100_000_000, 64) > 4 * (1 << 31));
}
