//! Reads the table of contents of a `pg_dump --format=custom` archive. A schema-only archive holds nothing else.

use crate::text::Charset;

/// The minor versions of the format that `pg_dump` 14 to 18 write.
const VERSIONS: std::ops::RangeInclusive<u8> = 14..=16;
const POST_DATA: i64 = 4;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum ArchiveError {
    #[error("its archive has format version {0}.{1}, which this pgbraid does not know")]
    Version(u8, u8),
    #[error("its output is not a whole archive")]
    Malformed,
}

/// One object of the dump, which `pg_dump` calls a TOC entry.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Entry {
    pub id: u32,
    /// The ids of the entries that this one depends on.
    pub dependencies: Vec<u32>,
    /// The OIDs of its catalog and of the object, or zeros.
    pub object: (u32, u32),
    pub schema: String,
    /// Such as `TABLE` or `FK CONSTRAINT`.
    pub kind: String,
    /// A label for people, which is not valid SQL.
    pub name: String,
    pub is_post_data: bool,
    pub create: String,
    pub drop: String,
    pub access_method: String,
    /// Only the archives of versions in which a partitioned table can have an access method say this.
    pub is_partitioned: bool,
    pub owner: String,
}

impl Entry {
    /// Has a table created with the default replica identity.
    pub fn reset_identity(&mut self) {
        let ending = " REPLICA IDENTITY FULL;\n";
        let Some(end) = self.create.rfind(ending) else { return };
        if let Some(start) = self.create[..end].rfind("\nALTER TABLE ONLY ") {
            self.create.replace_range(start..end + ending.len(), "");
        }
    }
}

struct Cursor<'a> {
    rest: &'a [u8],
    int_size: usize,
}

impl<'a> Cursor<'a> {
    fn take(&mut self, length: usize) -> Option<&'a [u8]> {
        self.rest.split_off(..length)
    }

    /// A sign byte, then the magnitude with its low byte first.
    fn int(&mut self) -> Option<i64> {
        let (&sign, bytes) = self.take(1 + self.int_size)?.split_first()?;
        let magnitude = bytes.iter().rfold(0i64, |value, &byte| value.wrapping_shl(8) | i64::from(byte));
        Some(if sign == 0 { magnitude } else { magnitude.wrapping_neg() })
    }

    /// A missing string reads as an empty one.
    fn string(&mut self) -> Option<&'a [u8]> {
        let length = usize::try_from(self.int()?).unwrap_or(0);
        self.take(length)
    }

    fn skip(&mut self, ints: usize, strings: usize) -> Option<()> {
        self.take(ints * (1 + self.int_size))?;
        (0..strings).try_for_each(|_| self.string().map(drop))
    }
}

/// The entries, in an order in which they can be created.
pub fn entries(archive: &[u8], charset: Charset) -> Result<Vec<Entry>, ArchiveError> {
    let Some(&[major, minor, _, int_size, offset_size, _, ref rest @ ..]) = archive.strip_prefix(b"PGDMP")
    else {
        return Err(ArchiveError::Malformed);
    };
    if major != 1 || !VERSIONS.contains(&minor) {
        return Err(ArchiveError::Version(major, minor));
    }
    let mut cursor = Cursor { rest, int_size: int_size.into() };
    contents(&mut cursor, minor, offset_size.into(), charset).ok_or(ArchiveError::Malformed)
}

fn contents(cursor: &mut Cursor<'_>, minor: u8, offset_size: usize, charset: Charset) -> Option<Vec<Entry>> {
    let compression = if minor >= 15 { 1 } else { 1 + cursor.int_size };
    cursor.take(compression)?;
    // Skip the time of the dump, the database's name and two versions.
    cursor.skip(7, 3)?;
    let text = |cursor: &mut Cursor<'_>| cursor.string().map(|bytes| charset.decode(bytes));
    let mut entries = Vec::new();
    for _ in 0..cursor.int()? {
        let mut entry = Entry { id: cursor.int()?.try_into().ok()?, ..Entry::default() };
        // Skip whether the entry has rows.
        cursor.skip(1, 0)?;
        entry.object = (text(cursor)?.parse().ok()?, text(cursor)?.parse().ok()?);
        (entry.name, entry.kind) = (text(cursor)?, text(cursor)?);
        entry.is_post_data = cursor.int()? == POST_DATA;
        (entry.create, entry.drop) = (text(cursor)?, text(cursor)?);
        // Skip the COPY statement and the tablespace.
        (_, entry.schema, _, entry.access_method) =
            (text(cursor)?, text(cursor)?, text(cursor)?, text(cursor)?);
        entry.is_partitioned = minor >= 16 && cursor.int()? == i64::from(b'p');
        entry.owner = text(cursor)?;
        // Skip the WITH OIDS flag.
        cursor.skip(0, 1)?;
        entry.dependencies = std::iter::from_fn(|| text(cursor)?.parse().ok()).collect();
        // Skip the file offset of the entry's rows.
        cursor.take(1 + offset_size)?;
        entries.push(entry);
    }
    Some(entries)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn a_newer_format_is_refused() {
        let archive = b"PGDMP\x01\x11\x00\x04\x08\x01";
        assert_eq!(entries(archive, Charset::named("UTF8")), Err(ArchiveError::Version(1, 17)));
    }

    proptest! {
        #[test]
        fn a_cut_header_is_malformed(rest in prop::collection::vec(any::<u8>(), 0..50)) {
            let archive = [b"PGDMP\x01\x10\x00\x04\x08\x01", &rest[..]].concat();
            prop_assert_eq!(entries(&archive, Charset::named("UTF8")), Err(ArchiveError::Malformed));
        }
    }
}
