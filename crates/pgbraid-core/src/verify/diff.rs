//! Finds the buckets whose sums differ, and the differences between their rows.

use std::cmp::Ordering;

use serde::{Deserialize, Serialize};

/// Listing this many rows costs less than another scan for their buckets.
const FEW_ROWS: u64 = 10_000;
const ROWS_PER_BUCKET: u64 = 32;
/// A server can group by this many buckets within the default `work_mem`.
const MOST_BUCKETS: u64 = 16_384;
/// What each row adds to its bucket besides its hash, so that the number of rows counts too.
const ROW_WEIGHT: u64 = 0x9E37_79B9_7F4A_7C15;

/// The sums of one table's row hashes, by bucket: the source's are added, and the target's are subtracted.
#[derive(Debug, Clone)]
pub struct BucketSums {
    /// The row counts of the source and of the target.
    pub rows: [u64; 2],
    balances: Vec<u64>,
}

impl Default for BucketSums {
    /// All rows are in one bucket.
    fn default() -> Self {
        Self { rows: [0; 2], balances: vec![0] }
    }
}

impl BucketSums {
    /// The number of buckets, which is a power of two.
    pub fn buckets(&self) -> usize {
        self.balances.len()
    }

    /// Adds a number of rows of one bucket, with the sum of their hashes.
    pub fn add(&mut self, is_source: bool, bucket: usize, rows: u64, sum: i128) {
        let weight = (sum as u64).wrapping_add(rows.wrapping_mul(ROW_WEIGHT));
        let balance = &mut self.balances[bucket];
        *balance = if is_source { balance.wrapping_add(weight) } else { balance.wrapping_sub(weight) };
        self.rows[usize::from(!is_source)] += rows;
    }

    /// Whether both sides hold the same rows.
    pub fn is_equal(&self) -> bool {
        self.rows[0] == self.rows[1] && self.balances.iter().all(|&balance| balance == 0)
    }

    /// For each bucket, whether its rows have to be listed.
    pub fn differing(&self) -> Vec<bool> {
        self.balances.iter().map(|&balance| balance != 0 || self.buckets() == 1).collect()
    }

    /// Empty sums with more buckets, if another scan is likely to cost less than listing all rows.
    pub fn finer(&self) -> Option<Self> {
        let (fewer, more) = (self.rows[0].min(self.rows[1]), self.rows[0].max(self.rows[1]));
        let buckets = (more / ROWS_PER_BUCKET).next_power_of_two().min(MOST_BUCKETS);
        (fewer > FEW_ROWS).then(|| Self { rows: [0; 2], balances: vec![0; buckets as usize] })
    }
}

/// How a row differs. A repair goes in this order, which frees unique values before they are needed.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Difference {
    /// Only the target has the row.
    Extra,
    /// Both sides have the key, with different values.
    Changed,
    /// Only the source has the row.
    Missing,
}

impl Difference {
    pub const ALL: [Self; 3] = [Self::Extra, Self::Changed, Self::Missing];

    pub fn word(self) -> &'static str {
        match self {
            Self::Extra => "extra",
            Self::Changed => "changed",
            Self::Missing => "missing",
        }
    }
}

/// A row of a bucket whose sums differ.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListedRow {
    /// The hash of the row's key, or of the whole row if the table has no key.
    pub key: i64,
    /// The hash of the whole row.
    pub row: i64,
    /// A hash that identifies this row version.
    pub version: i64,
    pub ctid: String,
    /// The length of the row as text.
    pub bytes: u64,
    /// The key's values, or the start of the row's text if the table has no key.
    pub values: Vec<Option<String>>,
}

/// Reports the differences between two lists that are ordered by `key` and `row`, in constant memory.
///
/// An extra row comes with the target's entry, and any other with the source's.
pub fn merge<E>(
    mut source: impl FnMut() -> Result<Option<ListedRow>, E>,
    mut target: impl FnMut() -> Result<Option<ListedRow>, E>,
    mut report: impl FnMut(Difference, ListedRow) -> Result<(), E>,
) -> Result<(), E> {
    let (mut ours, mut theirs) = (source()?, target()?);
    // A row that has no equal. It is held back, because the other side's next row may have the same key.
    let mut lone: Option<(Difference, ListedRow)> = None;
    loop {
        let order = match (&ours, &theirs) {
            (Some(ours), Some(theirs)) => (ours.key, ours.row).cmp(&(theirs.key, theirs.row)),
            (Some(_), None) => Ordering::Less,
            (None, Some(_)) => Ordering::Greater,
            (None, None) => return lone.map_or(Ok(()), |(kind, entry)| report(kind, entry)),
        };
        let (kind, entry) = match order {
            Ordering::Less => (Difference::Missing, std::mem::replace(&mut ours, source()?)),
            Ordering::Greater => (Difference::Extra, std::mem::replace(&mut theirs, target()?)),
            Ordering::Equal => {
                (ours, theirs) = (source()?, target()?);
                continue;
            }
        };
        let entry = entry.expect("the lesser side has an entry");
        match lone.take() {
            Some((other, earlier)) if other != kind && earlier.key == entry.key => {
                report(Difference::Changed, if kind == Difference::Missing { entry } else { earlier })?
            }
            earlier => {
                earlier.map_or(Ok(()), |(kind, entry)| report(kind, entry))?;
                lone = Some((kind, entry));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;

    use proptest::prelude::*;

    use super::*;

    fn differences(source: &[(i64, i64)], target: &[(i64, i64)]) -> Vec<(Difference, i64, i64)> {
        let list = |rows: &[(i64, i64)]| {
            let mut rows = rows.to_vec();
            rows.sort_unstable();
            let mut rows = rows.into_iter();
            move || Ok::<_, ()>(rows.next().map(|(key, row)| ListedRow { key, row, ..ListedRow::default() }))
        };
        let mut found = Vec::new();
        let note = |kind, entry: ListedRow| {
            found.push((kind, entry.key, entry.row));
            Ok(())
        };
        merge(list(source), list(target), note).unwrap();
        found
    }

    #[test]
    fn only_the_bucket_that_differs_is_listed() {
        let mut sums = BucketSums::default();
        sums.add(true, 0, 50_000, 7);
        assert!(sums.finer().is_none(), "against an empty table every row differs");
        sums.add(false, 0, 50_000, 8);
        let mut sums = sums.finer().unwrap();
        sums.add(true, 1, 2, -5);
        sums.add(true, 1, 1, i128::from(i64::MIN) * 3);
        sums.add(false, 1, 3, i128::from(i64::MIN) * 3 - 5);
        assert!(sums.is_equal());
        sums.add(true, 2, 1, 0);
        assert_eq!(sums.differing()[..4], [false, false, true, false]);
    }

    proptest! {
        #[test]
        fn rows_with_one_key_are_paired(
            source in prop::collection::btree_map(0..12i64, 0..3i64, 0..12),
            target in prop::collection::btree_map(0..12i64, 0..3i64, 0..12),
        ) {
            let expected: Vec<_> = (0..12).filter_map(|key| match (source.get(&key), target.get(&key)) {
                (Some(&row), None) => Some((Difference::Missing, key, row)),
                (None, Some(&row)) => Some((Difference::Extra, key, row)),
                (Some(&row), Some(&other)) if row != other => Some((Difference::Changed, key, row)),
                _ => None,
            }).collect();
            let rows = |side: BTreeMap<i64, i64>| side.into_iter().collect::<Vec<_>>();
            prop_assert_eq!(differences(&rows(source), &rows(target)), expected);
        }

        #[test]
        fn rows_without_a_key_are_counted(
            source in prop::collection::vec(0..5i64, 0..20),
            target in prop::collection::vec(0..5i64, 0..20),
        ) {
            let rows = |side: &[i64]| side.iter().map(|&row| (row, row)).collect::<Vec<_>>();
            let found = differences(&rows(&source), &rows(&target));
            let mut expected = Vec::new();
            for row in 0..5 {
                let [ours, theirs] = [&source, &target].map(|side| side.iter().filter(|&&it| it == row).count());
                let kind = if ours > theirs { Difference::Missing } else { Difference::Extra };
                expected.extend(vec![(kind, row, row); ours.abs_diff(theirs)]);
            }
            prop_assert_eq!(found, expected);
        }
    }
}
