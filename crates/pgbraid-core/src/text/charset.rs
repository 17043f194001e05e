//! Converts names and messages between a database's encoding and Rust strings, without loss.
//!
//! Every connection uses the source's encoding, so pgbraid never converts the values in rows. A byte that is no
//! character, or whose character would not encode back to the same byte, is kept as a private-use code point.

use encoding_rs::Encoding;

const ESCAPE_BASE: u32 = 0x10_FE00;

/// How the bytes on a connection map to characters.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub struct Charset(Option<&'static Encoding>);

impl Charset {
    /// Takes a PostgreSQL encoding name. An unknown encoding, and `SQL_ASCII`, is read as UTF-8.
    pub fn named(encoding: &str) -> Self {
        let label = match encoding {
            "LATIN7" => "iso-8859-13".to_owned(),
            "LATIN8" => "iso-8859-14".to_owned(),
            "LATIN9" => "iso-8859-15".to_owned(),
            "LATIN10" => "iso-8859-16".to_owned(),
            "KOI8R" => "koi8-r".to_owned(),
            "KOI8U" => "koi8-u".to_owned(),
            "WIN866" => "ibm866".to_owned(),
            "EUC_CN" => "gbk".to_owned(),
            other => other.replace("WIN", "windows-").replace('_', "-"),
        };
        Self(Encoding::for_label(label.as_bytes()).filter(|&found| found != encoding_rs::UTF_8))
    }

    pub fn decode(self, bytes: &[u8]) -> String {
        let escape = |&byte: &u8| match byte {
            ..0x80 => char::from(byte),
            _ => char::from_u32(ESCAPE_BASE + u32::from(byte)).expect("a private-use code point"),
        };
        let Some(encoding) = self.0 else {
            let mut text = String::with_capacity(bytes.len());
            for chunk in bytes.utf8_chunks() {
                for character in chunk.valid().chars() {
                    match escaped_byte(character) {
                        None => text.push(character),
                        Some(_) => text.extend(character.to_string().as_bytes().iter().map(escape)),
                    }
                }
                text.extend(chunk.invalid().iter().map(escape));
            }
            return text;
        };
        match encoding.decode_without_bom_handling_and_without_replacement(bytes) {
            Some(text) if self.encode(&text) == bytes => text.into_owned(),
            _ => bytes.iter().map(escape).collect(),
        }
    }

    /// A character that the encoding lacks becomes `&#N;`, so a name that contains it matches no object.
    pub fn encode(self, text: &str) -> Vec<u8> {
        if text.is_ascii() {
            return text.into();
        }
        let mut bytes = Vec::with_capacity(text.len());
        for character in text.chars() {
            let buffer = &mut [0; 4];
            let utf8 = character.encode_utf8(buffer);
            match (escaped_byte(character), self.0) {
                (Some(byte), _) => bytes.push(byte),
                (None, Some(encoding)) => bytes.extend_from_slice(&encoding.encode(utf8).0),
                (None, None) => bytes.extend_from_slice(utf8.as_bytes()),
            }
        }
        bytes
    }
}

pub(crate) fn escaped_byte(character: char) -> Option<u8> {
    u8::try_from(u32::from(character).checked_sub(ESCAPE_BASE)?).ok().filter(|byte| !byte.is_ascii())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn names_read_as_their_characters() {
        assert_eq!(Charset::named("LATIN1").decode(b"stra\xDFe"), "straße");
        assert_eq!(Charset::named("WIN1251").decode(b"\xE4\xE0"), "да");
        assert_eq!(Charset::named("EUC_JP").decode(b"\xC9\xBD"), "表");
        assert_eq!(Charset::named("SQL_ASCII").decode("é".as_bytes()), "é");
    }

    proptest! {
        #[test]
        fn any_bytes_survive_the_round_trip(
            name in prop::sample::select(&["UTF8", "SQL_ASCII", "LATIN1", "WIN1252", "EUC_JP", "EUC_TW"][..]),
            mut bytes: Vec<u8>,
            lookalike: bool,
        ) {
            if lookalike {
                bytes.extend("\u{10FE90}".as_bytes());
            }
            let charset = Charset::named(name);
            prop_assert_eq!(charset.encode(&charset.decode(&bytes)), bytes);
        }
    }
}
