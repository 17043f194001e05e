//! The patterns that choose the reverse subscription's tables.

use std::collections::BTreeMap;

use crate::text::{TableName, ident};

/// Patterns for `--table` that match exactly these tables: one for each schema.
pub fn patterns<'a>(tables: impl IntoIterator<Item = &'a TableName>) -> Vec<String> {
    let mut by_schema: BTreeMap<&str, Vec<String>> = BTreeMap::new();
    for name in tables {
        by_schema.entry(&name.schema).or_default().push(ident(&name.table));
    }
    by_schema
        .into_iter()
        .map(|(schema, tables)| format!("{}.({})", ident(schema), tables.join("|")))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::text::Pattern;

    #[test]
    fn patterns_match_the_tables_and_no_others() {
        let names = [("public", "a"), ("public", "b|\"c\".*"), ("Odd.(", "A")];
        let names = names.map(|(schema, table)| TableName::new(schema, table));
        let patterns: Vec<Pattern> = patterns(&names).iter().map(|text| text.parse().unwrap()).collect();
        let matches = |name: &TableName| patterns.iter().any(|pattern| pattern.matches(name, true));
        assert!(names.iter().all(matches));
        for (schema, table) in [("public", "b"), ("public", "ab"), ("public", "A"), ("other", "a")] {
            assert!(!matches(&TableName::new(schema, table)), "{schema}.{table}");
        }
    }
}
