//! A hash table that numbers keys in the order in which they arrive.

use xxhash_rust::xxh3::xxh3_64;

use super::{Keys, spread};

/// The id of no key.
pub(crate) const ABSENT: u32 = u32::MAX;

const FIRST_SLOTS: usize = 16;

/// Open addressing with linear probing, at most half full.
#[derive(Clone, Debug)]
pub(crate) struct KeyTable {
    slots: Vec<u32>,
    words: Vec<i64>,
    encodings: Vec<u8>,
    encoding_ends: Vec<usize>,
    /// NULL has no word of its own, so it takes no slot.
    null_id: u32,
    /// The top bits of the hash, which all keys of a partition share.
    partition_bits: u32,
    /// How far keys lie from their first slots, in all.
    displacement: usize,
    /// Some strides defeat [`spread`]. A table that meets one changes to a stronger hash.
    is_scrambled: bool,
}

impl KeyTable {
    pub(crate) fn new(partition_bits: u32) -> Self {
        Self {
            slots: vec![ABSENT; FIRST_SLOTS],
            words: Vec::new(),
            encodings: Vec::new(),
            encoding_ends: Vec::new(),
            null_id: ABSENT,
            partition_bits,
            displacement: 0,
            is_scrambled: false,
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.words.len()
    }

    pub(crate) fn ids(&self) -> Vec<u32> {
        (0..self.len() as u32).collect()
    }

    pub(crate) fn bytes(&self) -> usize {
        4 * self.slots.len() + 8 * (self.words.capacity() + self.encoding_ends.capacity()) + self.encodings.capacity()
    }

    /// The id of each key. Those that are new get the next ones.
    pub(crate) fn insert(&mut self, keys: &Keys) -> Vec<u32> {
        let words = keys.words.iter();
        match (&keys.encoded, &keys.nulls) {
            (Some(rows), _) => words.zip(rows).map(|(&word, row)| self.insert_one(word, Some(row.data()))).collect(),
            (None, None) => {
                let (mut ids, doubtful) = self.guess(&keys.words);
                doubtful.iter().for_each(|&row| ids[row as usize] = self.insert_one(keys.words[row as usize], None));
                ids
            }
            (None, Some(nulls)) => words
                .zip(nulls)
                .map(|(&word, valid)| if valid { self.insert_one(word, None) } else { self.insert_null() })
                .collect(),
        }
    }

    /// The id of each key, or [`ABSENT`].
    pub(crate) fn find(&self, keys: &Keys, nulls_match: bool) -> Vec<u32> {
        let words = keys.words.iter();
        let mut ids: Vec<_> = match &keys.encoded {
            Some(rows) => words.zip(rows).map(|(&word, row)| self.probe(word, Some(row.data())).1).collect(),
            None => {
                let (mut ids, doubtful) = self.guess(&keys.words);
                doubtful.iter().for_each(|&row| ids[row as usize] = self.probe(keys.words[row as usize], None).1);
                ids
            }
        };
        if let Some(nulls) = keys.nulls.as_ref().filter(|_| !nulls_match || keys.encoded.is_none()) {
            let null_id = if nulls_match { self.null_id } else { ABSENT };
            ids.iter_mut().zip(nulls).filter(|(_, valid)| !valid).for_each(|(id, _)| *id = null_id);
        }
        ids
    }

    pub(super) fn word(&self, id: u32) -> i64 {
        self.words[id as usize]
    }

    pub(super) fn encoding(&self, id: u32) -> &[u8] {
        let start = id.checked_sub(1).map_or(0, |previous| self.encoding_ends[previous as usize]);
        &self.encodings[start..self.encoding_ends[id as usize]]
    }

    pub(super) fn null_id(&self) -> Option<u32> {
        Some(self.null_id).filter(|&id| id != ABSENT)
    }

    /// The id in each word's first slot, and the rows for which that is not the word's own.
    /// No branch here depends on what is read, so the cache misses overlap.
    fn guess(&self, words: &[i64]) -> (Vec<u32>, Vec<u32>) {
        let ids: Vec<_> = words.iter().map(|&word| self.slots[self.first_slot(word)]).collect();
        let Some(last) = self.len().checked_sub(1) else { return (ids, (0..words.len() as u32).collect()) };
        let (mut doubtful, mut count) = (vec![0; words.len()], 0);
        for (row, (&id, &word)) in ids.iter().zip(words).enumerate() {
            doubtful[count] = row as u32;
            count += usize::from((id == ABSENT) | (self.words[last.min(id as usize)] != word));
        }
        doubtful.truncate(count);
        (ids, doubtful)
    }

    #[inline(always)]
    fn insert_one(&mut self, word: i64, encoding: Option<&[u8]>) -> u32 {
        match self.probe(word, encoding) {
            (slot, ABSENT) => self.add(slot, word, encoding),
            (_, id) => id,
        }
    }

    /// The slot that holds a key or would, and the id in it.
    #[inline(always)]
    fn probe(&self, word: i64, encoding: Option<&[u8]>) -> (usize, u32) {
        let mut slot = self.first_slot(word);
        loop {
            let id = self.slots[slot];
            if id == ABSENT || (self.word(id) == word && encoding.is_none_or(|bytes| bytes == self.encoding(id))) {
                return (slot, id);
            }
            slot = self.wrap(slot + 1);
        }
    }

    #[inline(always)]
    fn first_slot(&self, word: i64) -> usize {
        let hash = if self.is_scrambled { scramble(word) } else { spread(word) << self.partition_bits };
        ((u128::from(hash) * self.slots.len() as u128) >> 64) as usize
    }

    fn wrap(&self, slot: usize) -> usize {
        slot & (self.slots.len() - 1)
    }

    #[inline(never)]
    fn add(&mut self, slot: usize, word: i64, encoding: Option<&[u8]>) -> u32 {
        let id = self.len() as u32;
        self.slots[slot] = id;
        self.words.push(word);
        if let Some(bytes) = encoding {
            self.encodings.extend_from_slice(bytes);
            self.encoding_ends.push(self.encodings.len());
        }
        self.displacement += self.wrap(slot.wrapping_sub(self.first_slot(word)));
        if 2 * self.len() > self.slots.len() || self.is_clustered() {
            self.rebuild();
        }
        id
    }

    fn insert_null(&mut self) -> u32 {
        if self.null_id == ABSENT {
            self.null_id = self.len() as u32;
            self.words.push(0);
        }
        self.null_id
    }

    /// Random keys lie half a slot from home on average.
    fn is_clustered(&self) -> bool {
        !self.is_scrambled && self.displacement > 2 * self.len() + 256
    }

    #[cold]
    fn rebuild(&mut self) {
        self.is_scrambled |= self.is_clustered();
        self.slots = vec![ABSENT; (2 * self.len()).next_power_of_two().max(FIRST_SLOTS)];
        self.displacement = 0;
        for id in (0..self.len() as u32).filter(|&id| id != self.null_id) {
            let mut slot = self.first_slot(self.word(id));
            while self.slots[slot] != ABSENT {
                slot = self.wrap(slot + 1);
                self.displacement += 1;
            }
            self.slots[slot] = id;
            if self.is_clustered() {
                return self.rebuild();
            }
        }
    }
}

#[inline(never)]
fn scramble(word: i64) -> u64 {
    xxh3_64(&word.to_le_bytes())
}
