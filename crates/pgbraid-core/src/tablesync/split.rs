//! Divides a copy into loads, each of which is one target transaction.

use std::ops::Range;

/// A table is split only into ranges at least this large.
const SMALLEST_RANGE: u64 = 16 << 20;
/// No range is larger, so that no worker is left with a long one at the end.
const LARGEST_RANGE: u64 = 1 << 30;
/// Each worker gets more than one range, so that a worker that finishes early finds more to do.
const RANGES_PER_WORKER: u64 = 2;

/// The size of a table or partition that holds rows.
#[derive(Debug, Clone, Copy, PartialEq, Eq, serde::Deserialize)]
pub struct Extent {
    pub pages: u32,
    /// Includes TOAST, since a few heap pages can point to gigabytes.
    pub bytes: u64,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct PageRange {
    /// An index into the extents of the load's table.
    pub extent: usize,
    /// The pages, or `None` for all. The last range of an extent ends at `u32::MAX`.
    pub pages: Option<Range<u32>>,
}

/// What one target transaction copies.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Load {
    /// An index into the tables given to [`split`].
    pub table: usize,
    pub ranges: Vec<PageRange>,
    pub bytes: u64,
}

/// The loads for these tables, those of the largest table first. A table that `is_whole` is one load.
pub fn split(tables: &[Vec<Extent>], workers: usize, is_whole: impl Fn(usize) -> bool) -> Vec<Load> {
    let size = |extents: &[Extent]| extents.iter().map(|extent| extent.bytes).sum::<u64>();
    let total: u64 = tables.iter().map(|extents| size(extents)).sum();
    let share = (total / (workers as u64 * RANGES_PER_WORKER)).clamp(SMALLEST_RANGE, LARGEST_RANGE);
    let mut order: Vec<usize> = (0..tables.len()).collect();
    order.sort_by_cached_key(|&table| std::cmp::Reverse(size(&tables[table])));
    let mut loads = Vec::new();
    for table in order {
        let limit = if workers == 1 || is_whole(table) { u64::MAX } else { share };
        let mut load = Load { table, ranges: Vec::new(), bytes: 0 };
        for (extent, &Extent { pages, bytes }) in tables[table].iter().enumerate() {
            let (pages, ranges) = (u64::from(pages), bytes.div_ceil(limit).min(pages.into()).max(1));
            let edge = |index: u64| if index == ranges { u32::MAX } else { (pages * index / ranges) as u32 };
            for index in 0..ranges {
                if !load.ranges.is_empty() && load.bytes + bytes / ranges > limit {
                    loads.push(std::mem::replace(&mut load, Load { table, ranges: Vec::new(), bytes: 0 }));
                }
                let pages = (ranges > 1).then(|| edge(index)..edge(index + 1));
                load.ranges.push(PageRange { extent, pages });
                load.bytes += bytes / ranges;
            }
        }
        loads.push(load);
    }
    loads
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_small_heap_with_much_toast_is_split_and_goes_first() {
        let tables =
            [vec![Extent { pages: 100, bytes: 819_200 }], vec![Extent { pages: 16, bytes: 800 << 20 }]];
        let loads = split(&tables, 4, |_| false);
        assert_eq!(loads.iter().map(|load| load.table).collect::<Vec<_>>(), [1, 1, 1, 1, 1, 1, 1, 1, 0]);
        assert_eq!(split(&tables, 4, |_| true).len(), 2);
    }

    proptest! {
        #[test]
        fn every_page_is_in_exactly_one_load(
            sizes in prop::collection::vec(prop::collection::vec((0..500_000u32, 0..5u64 << 30), 0..4), 0..5),
            workers in 1..9usize,
        ) {
            let extents = |table: &Vec<(u32, u64)>| table.iter().map(|&(pages, bytes)| Extent { pages, bytes }).collect();
            let tables: Vec<Vec<Extent>> = sizes.iter().map(extents).collect();
            let loads = split(&tables, workers, |_| false);
            for (table, extents) in tables.iter().enumerate() {
                prop_assert!(loads.iter().any(|load| load.table == table));
                for extent in 0..extents.len() {
                    let ranges = loads.iter().filter(|load| load.table == table).flat_map(|load| &load.ranges);
                    let mut next = 0;
                    for range in ranges.filter(|range| range.extent == extent) {
                        let pages = range.pages.clone().unwrap_or(0..u32::MAX);
                        prop_assert_eq!(pages.start, next);
                        next = pages.end;
                    }
                    prop_assert_eq!(next, u32::MAX);
                }
            }
        }
    }
}
