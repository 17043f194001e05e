//! Reads `synchronous_standby_names`, which any role may see.

/// Whether the setting can make a replication connection with this `application_name` a synchronous standby.
pub fn is_named(setting: &str, name: &str) -> bool {
    let is_ours = |word: &str| word == "*" || word.eq_ignore_ascii_case(name);
    let (mut is_found, mut is_quoted, mut word) = (false, false, String::new());
    let mut characters = setting.chars().chain([' ']).peekable();
    while let Some(character) = characters.next() {
        match character {
            '"' if is_quoted && characters.next_if_eq(&'"').is_some() => word.push('"'),
            '"' => is_quoted = !is_quoted,
            _ if is_quoted => word.push(character),
            // The words before the list are the method and the count, as in `FIRST 2 (`.
            '(' => (is_found, word) = (false, String::new()),
            _ if character.is_whitespace() || ",)".contains(character) => {
                is_found |= is_ours(&std::mem::take(&mut word))
            }
            _ => word.push(character),
        }
    }
    is_found
}

/// How many standbys have to confirm a commit.
pub fn required(setting: &str) -> usize {
    let method = setting.split_once('(').map_or("", |(method, _)| method);
    method.split_whitespace().find_map(|word| word.parse().ok()).unwrap_or(1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_name_in_every_form_of_the_setting() {
        for setting in ["sub", "a, SUB", "*", "FIRST 2 (a,sub)", "any 1(\"Sub\", b)", "2 (a, \"*\")"] {
            assert!(is_named(setting, "sub"), "{setting}");
        }
        for setting in ["", "sub1", "\"a,sub\"", "\"sub \"", "\"a\"\"sub\""] {
            assert!(!is_named(setting, "sub"), "{setting}");
        }
        assert!(!is_named("FIRST 1 (a)", "first") && !is_named("1(a)", "1"));
    }
}
