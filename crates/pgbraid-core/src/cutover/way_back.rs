//! The words with which the reverse subscription is described and started.

use std::collections::BTreeMap;

use regex_lite::Regex;

use crate::sql::{TableName, ident};

/// libpq's options that hold a secret.
const SECRETS: [&str; 5] =
    ["password", "sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key"];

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

/// A connection string as one word for a shell, without its secrets. Each value must be in quotes.
pub fn shell_word(conninfo: &str) -> String {
    let option = Regex::new(r"(?s)(\w+)='((?:[^'\\]|\\.)*)'").expect("the pattern is valid");
    let is_plain = |value: &str| {
        !value.is_empty()
            && value.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.,:/@".contains(&byte))
    };
    let options: Vec<String> = (option.captures_iter(conninfo))
        .filter(|found| !SECRETS.contains(&&found[1]))
        .map(
            |found| {
                if is_plain(&found[2]) { format!("{}={}", &found[1], &found[2]) } else { found[0].into() }
            },
        )
        .collect();
    format!("'{}'", options.join(" ").replace('\'', r"'\''"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::pattern::Pattern;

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

    #[test]
    fn a_printed_connection_string_has_no_secret_and_is_safe_to_paste() {
        let conninfo = r"host='db1' sslpassword='a\' user=\'b' dbname='$(x) y' password='z'";
        assert_eq!(shell_word(conninfo), r"'host=db1 dbname='\''$(x) y'\'''");
    }
}
