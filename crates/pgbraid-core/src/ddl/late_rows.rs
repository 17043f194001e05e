//! Deals with rows that were written before a type was altered, and that commit after it.
//!
//! `ALTER TYPE` does not wait for writers. Their rows are decoded with the old definition or with the new one, whichever
//! the walsender has cached, and arrive when the target has only the new one.

use serde::{Deserialize, Serialize};

use crate::Lsn;
use crate::protocol::{Cell, Format, Tuple};
use crate::relation::Table;

/// The state keeps these until no transaction from before them is left.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct AlteredType {
    pub commit: Lsn,
    /// The source's tables that use the type.
    pub tables: Vec<u32>,
    /// It is `None` if a composite type has got or lost an attribute.
    pub rename: Option<LabelRename>,
}

#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct LabelRename {
    /// The enum's OID on the target.
    pub type_oid: u32,
    pub from: String,
    pub to: String,
}

/// The row cannot be read with certainty, so its table has to be copied again.
#[derive(Debug, PartialEq, Eq)]
pub struct Outdated;

/// The tuple with today's labels. `later` are the changes that have committed since it was written, in their order, and
/// `encode` gives a text in the source's encoding.
pub fn current_row(
    tuple: &Tuple,
    table: &Table,
    later: &[&AlteredType],
    encode: impl Fn(&str) -> Vec<u8>,
) -> Result<Tuple, Outdated> {
    let renames: Vec<&LabelRename> =
        later.iter().map(|it| it.rename.as_ref()).collect::<Option<_>>().ok_or(Outdated)?;
    let mut values: Vec<Option<Vec<u8>>> = vec![None; table.columns.len()];
    for ((cell, column), renamed) in tuple.cells().zip(&table.columns).zip(&mut values) {
        let Cell::Value(sent) = cell else { continue };
        for (at, LabelRename { type_oid, from, to }) in renames.iter().copied().enumerate() {
            let (value, label) = (renamed.as_deref().unwrap_or(sent), encode(from));
            if column.base_oid == *type_oid && value == label {
                // If another label takes this name, the value may be that one under its new name.
                if renames[at..].iter().any(|it| it.type_oid == *type_oid && it.to == *from) {
                    return Err(Outdated);
                }
                *renamed = Some(encode(to));
            } else if column.base_oid != *type_oid && column.leaves.iter().any(|leaf| leaf.oid == *type_oid) {
                let is_escaped = label.is_empty() || label.iter().any(|byte| b"\"\\".contains(byte));
                if is_escaped || value.windows(label.len()).any(|part| part == label) {
                    return Err(Outdated);
                }
            }
        }
    }
    let cells =
        tuple.cells().zip(&values).map(|(cell, renamed)| renamed.as_deref().map_or(cell, Cell::Value));
    Ok(Tuple::new(cells, Format::Text))
}
