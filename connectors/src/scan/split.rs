//! Chooses how to split a scan. It asks the server nothing: the choice follows from [`Facts`].

/// Below this a second connection costs more than it saves.
const SMALL_TABLE_BYTES: u64 = 8 << 20;
/// Small enough that the streams end together, and large enough to hide a round trip.
const PIECE_BYTES: u64 = 32 << 20;
const MAX_PIECES: u64 = 1000;
/// The server plans every piece once for each partition.
const MAX_PARTITION_PLANS: u64 = 10_000;

#[derive(Clone, Debug, Default)]
pub(super) struct Facts {
    pub(super) version: u32,
    pub(super) shares_snapshots: bool,
    pub(super) storage: Storage,
    /// A column on which a range costs only its share of the table.
    pub(super) key: Option<Key>,
    /// Whether the server would serve the query's filter from an index, or from one segment.
    pub(super) is_selective: bool,
    pub(super) result_bytes: u64,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) enum Storage {
    /// A view, a query, or a table that is at least in part foreign or external.
    #[default]
    Opaque,
    /// A Postgres table, with all its partitions or children.
    Local(Local),
    /// A Greenplum table that has each row on one of this many segments.
    Distributed(u32),
    /// A Greenplum table that is whole on every segment, or on the coordinator.
    Undistributed,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct Local {
    /// With values stored out of line.
    pub(super) bytes: u64,
    /// Of the longest heap.
    pub(super) pages: u64,
    pub(super) heaps: u64,
    /// False for other access methods, and for users with grants on columns only.
    pub(super) has_readable_ctid: bool,
    pub(super) has_row_policies: bool,
}

#[derive(Clone, Debug)]
pub(super) struct Key {
    pub(super) column: usize,
    pub(super) is_filtered: bool,
}

/// What the query and the table's options ask for.
#[derive(Clone, Debug, Default)]
pub(super) struct Wishes {
    pub(super) streams: usize,
    pub(super) column: Option<usize>,
    pub(super) pieces: Option<usize>,
    pub(super) has_limit: bool,
    pub(super) only_counts: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
pub(super) enum Split {
    Whole,
    Pages { pages: u64, pieces: u64 },
    Segments(u32),
    Keys { column: usize, pieces: u64 },
}

/// The split, and the reason for it.
pub(super) fn choose(facts: &Facts, wishes: &Wishes) -> (Split, &'static str) {
    let whole = |reason| (Split::Whole, reason);
    let asked = wishes.pieces.map(|pieces| pieces as u64);
    let streams = wishes.streams as u64;
    if wishes.only_counts {
        return whole("the server counts the rows");
    }
    if wishes.has_limit {
        return whole("the server applies the LIMIT");
    }
    if asked == Some(1) {
        return whole("partitions is 1");
    }
    if let Some(column) = wishes.column {
        let pieces = asked.unwrap_or(streams);
        return (Split::Keys { column, pieces }, "partition_column is set");
    }
    if !facts.shares_snapshots {
        return whole("this server cannot share a snapshot between connections");
    }
    if streams == 1 && asked.is_none() {
        return whole("there is one thread or connection");
    }
    let table = match &facts.storage {
        Storage::Opaque => return whole("a view, query or foreign table has no parts to address"),
        Storage::Undistributed => return whole("the table is not spread over the segments"),
        Storage::Distributed(_) if facts.is_selective => {
            return whole("an index or one segment serves the filter");
        }
        Storage::Distributed(segments) => {
            return (Split::Segments(*segments), "each segment scans its own rows");
        }
        Storage::Local(table) => table,
    };
    if table.bytes < SMALL_TABLE_BYTES && asked.is_none() {
        return whole("the table is small");
    }
    let most = MAX_PIECES.min(MAX_PARTITION_PLANS / table.heaps.max(1));
    let pieces = asked.unwrap_or((table.bytes / PIECE_BYTES).min(most).max(streams));
    let keys = |key: &Key| {
        let column = key.column;
        let reason = "an index or the table's partitions prune on this column";
        (Split::Keys { column, pieces }, reason)
    };
    if facts.is_selective && asked.is_none() {
        return match &facts.key {
            Some(key) if key.is_filtered && facts.result_bytes >= SMALL_TABLE_BYTES => keys(key),
            _ => whole("an index serves the filter"),
        };
    }
    if facts.version >= 140_000 && table.has_readable_ctid {
        let (pages, pieces) = (table.pages, pieces.min(table.pages).max(1));
        return (Split::Pages { pages, pieces }, "each range reads only its own pages");
    }
    match &facts.key {
        Some(key) => keys(key),
        None => whole("page ranges are not available, and each key range would be a full scan"),
    }
}

/// Whether an imported snapshot holds. Earlier Greenplum 6 releases accept one, yet show newer rows.
pub(super) fn shares_snapshots(is_greenplum: bool, version: u32, banner: &str) -> bool {
    if !is_greenplum || version >= 120_000 {
        return true;
    }
    let Some((_, release)) = banner.split_once("Greenplum Database ") else {
        return false;
    };
    let numbers = release.split(|c: char| !c.is_ascii_digit()).take(3);
    numbers.map_while(|n| n.parse::<u32>().ok()).ge([6, 24, 3])
}

#[cfg(test)]
mod tests {
    use super::*;

    fn on_four_streams(facts: &Facts) -> Split {
        let wishes = Wishes { streams: 4, ..Wishes::default() };
        choose(facts, &wishes).0
    }

    fn greenplum(version: u32, release: &str, storage: Storage) -> Facts {
        let banner = format!("PostgreSQL 9.4.26 ({release} build dev) on x86_64-pc-linux-gnu");
        Facts { version, shares_snapshots: shares_snapshots(true, version, &banner), storage, ..Facts::default() }
    }

    fn postgres(version: u32, bytes: u64, pages: u64) -> Facts {
        Facts {
            version,
            shares_snapshots: true,
            storage: Storage::Local(Local { bytes, pages, heaps: 1, has_readable_ctid: true, has_row_policies: false }),
            ..Facts::default()
        }
    }

    #[test]
    fn greenplum_splits_by_segment_where_a_snapshot_holds() {
        for (version, release, expected) in [
            (90426, "Greenplum Database 6.24.3", Split::Segments(48)),
            (90426, "Greenplum Database 6.100.0", Split::Segments(48)),
            (90426, "Greenplum Database 6.24.2", Split::Whole),
            (90424, "Greenplum Database 6.9.7", Split::Whole),
            (90426, "Some Fork 9.0.0", Split::Whole),
            (120_012, "Greenplum Database 7.1.0", Split::Segments(48)),
            // New enough for page ranges, but `ctid` repeats across segments.
            (140_004, "Apache Cloudberry 2.0.0", Split::Segments(48)),
        ] {
            let facts = greenplum(version, release, Storage::Distributed(48));
            assert_eq!(on_four_streams(&facts), expected, "{release}");
        }
    }

    #[test]
    fn greenplum_reads_replicated_tables_views_and_lookups_whole() {
        let facts = |storage| greenplum(90426, "Greenplum Database 6.24.3", storage);
        let lookup = Facts { is_selective: true, ..facts(Storage::Distributed(48)) };
        for facts in [facts(Storage::Undistributed), facts(Storage::Opaque), lookup] {
            assert_eq!(on_four_streams(&facts), Split::Whole, "{facts:?}");
        }
    }

    #[test]
    fn out_of_line_values_count_towards_the_number_of_page_ranges() {
        let (pages, pieces) = (100, 100);
        let split = on_four_streams(&postgres(140_000, 100 * PIECE_BYTES, pages));
        assert_eq!(split, Split::Pages { pages, pieces });
        assert_eq!(on_four_streams(&postgres(140_000, 819_200, pages)), Split::Whole);
    }

    #[test]
    fn before_postgres_14_only_a_key_that_prunes_splits_a_table() {
        let mut facts = postgres(130_009, 1 << 30, 1 << 17);
        assert_eq!(on_four_streams(&facts), Split::Whole);
        let (column, pieces) = (2, 32);
        facts.key = Some(Key { column, is_filtered: false });
        assert_eq!(on_four_streams(&facts), Split::Keys { column, pieces });
    }
}
