//! Parsers for the values of flags that several commands have.

use std::ffi::OsStr;
use std::net::{Ipv4Addr, SocketAddr, ToSocketAddrs};

use clap::builder::{PossibleValue, TypedValueParser};
use clap::{Arg, Command, ValueEnum};
use pgbraid_core::text::choose;

pub const DEFAULT_NAME: &str = "pgbraid";
pub const LONGEST_SLOT_NAME: usize = 63;

/// Accepts what PostgreSQL accepts as the name of a slot, up to `LONGEST` bytes.
pub fn slot_name<const LONGEST: usize>(text: &str) -> Result<String, String> {
    let (text, is_allowed) =
        (text.trim(), |it: u8| it.is_ascii_lowercase() || it.is_ascii_digit() || it == b'_');
    match (1..=LONGEST).contains(&text.len()) && text.bytes().all(is_allowed) {
        true => Ok(text.into()),
        false => Err(format!("use 1 to {LONGEST} lower-case letters, digits and underscores")),
    }
}

/// One name of a list with commas, which may have spaces after them.
pub fn listed_name(text: &str) -> Result<String, &'static str> {
    Some(text.trim().to_owned()).filter(|name| !name.is_empty()).ok_or("a name in the list is empty")
}

/// An address to listen on. As for Prometheus's exporters, `:9187` means every interface.
pub fn address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim().trim_start_matches("http://");
    let on = |host: Ipv4Addr, port: &str| Some((host, port.parse().ok()?).into());
    let address = on(Ipv4Addr::LOCALHOST, text)
        .or_else(|| on(Ipv4Addr::UNSPECIFIED, text.strip_prefix(':')?))
        .or_else(|| text.to_socket_addrs().ok()?.next());
    address.ok_or_else(|| "give a port, or an address and a port such as 0.0.0.0:9187".into())
}

/// A flag with fixed choices, which takes them in any letter case and with any separator.
#[derive(Clone)]
pub struct Choice<T>(Vec<(PossibleValue, T)>);

impl<T> Choice<T> {
    pub fn among(choices: impl IntoIterator<Item = (&'static str, T)>) -> Self {
        Self(choices.into_iter().map(|(word, value)| (word.into(), value)).collect())
    }
}

impl Choice<&'static str> {
    pub fn words(words: impl IntoIterator<Item = &'static str>) -> Self {
        Self::among(words.into_iter().map(|word| (word, word)))
    }
}

impl<T: ValueEnum> Choice<T> {
    pub fn of_enum() -> Self {
        Self(
            T::value_variants().iter().filter_map(|it| Some((it.to_possible_value()?, it.clone()))).collect(),
        )
    }
}

impl<T: Clone + Send + Sync + 'static> TypedValueParser for Choice<T> {
    type Value = T;

    fn parse_ref(&self, command: &Command, flag: Option<&Arg>, text: &OsStr) -> Result<T, clap::Error> {
        let choices: Vec<_> =
            self.0.iter().map(|(word, it)| (word.get_name().to_owned(), it.clone())).collect();
        (move |text: &str| choose(&choices, text)).parse_ref(command, flag, text)
    }

    fn possible_values(&self) -> Option<Box<dyn Iterator<Item = PossibleValue> + '_>> {
        Some(Box::new(self.0.iter().map(|(word, _)| word.clone())))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_colon_without_a_host_means_every_interface() {
        for (text, meant) in
            [("9187", "127.0.0.1:9187"), (":9187", "0.0.0.0:9187"), ("[::1]:9187\r", "[::1]:9187")]
        {
            assert_eq!(address(text).unwrap().to_string(), meant);
        }
    }
}
