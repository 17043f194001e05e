//! Option names and fixed choices, in the spellings that people use for them.

/// The plain form of a word: in lower case, and with hyphens for underscores and spaces.
pub fn plain_word(text: &str) -> String {
    text.trim().to_lowercase().replace(['_', ' '], "-")
}

/// Reads the words that PostgreSQL accepts for a boolean.
pub fn parse_boolean(text: &str) -> Option<bool> {
    match plain_word(text).as_str() {
        "true" | "on" | "yes" | "1" => Some(true),
        "false" | "off" | "no" | "0" => Some(false),
        _ => None,
    }
}

/// Finds the choice that the text names. Any boolean word stands for `off`, or for `on` or `auto`.
pub fn choose<T: Clone>(choices: &[(impl AsRef<str>, T)], text: &str) -> Result<T, String> {
    let word = plain_word(text);
    let spellings: &[&str] = match parse_boolean(text) {
        Some(true) => &["on", "auto"],
        Some(false) => &["off"],
        None => &[&word],
    };
    let names = choices.iter().map(|(name, _)| name.as_ref());
    match names.clone().position(|name| spellings.contains(&name)) {
        Some(at) => Ok(choices[at].1.clone()),
        None => Err(format!("choose one of {}", super::list(names))),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_choice_is_found_in_any_spelling() {
        let choices = [("source-wins", 1), ("on", 2), ("off", 3)];
        for (text, expected) in [("SOURCE_WINS", 1), ("source wins\r", 1), ("true", 2), ("OFF", 3), ("No", 3)]
        {
            assert_eq!(choose(&choices, text), Ok(expected), "{text}");
        }
        assert_eq!(choose(&choices[..1], "false"), Err("choose one of source-wins".into()));
    }
}
