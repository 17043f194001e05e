//! What each hand-written parser must do with any bytes. The property tests and the fuzzer share these.

use pgbraid_core::ddl::Lexer;
use pgbraid_core::group::Alteration;
use pgbraid_core::protocol::{Frame, Message};
use pgbraid_core::schema::entries;
use pgbraid_core::text::{Charset, format_size, parse_duration, parse_size};

pub struct Parser {
    pub name: &'static str,
    /// Panics if the parser does, or if its result is wrong.
    pub check: fn(&[u8]),
    /// Valid input, to start from.
    pub samples: &'static [&'static [u8]],
}

pub const PARSERS: [Parser; 5] = [
    Parser {
        name: "pgoutput",
        check: pgoutput,
        samples: &[
            b"R\0\0\0\x01s\0t\0d\0\x01\x01a\0\0\0\0\x19\xff\xff\xff\xff",
            b"U\0\0\0\x01K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x0222u",
            b"T\0\0\0\x01\x02\0\0\0\x01",
        ],
    },
    Parser { name: "frames", check: frames, samples: &[b"k\0\0\0\0\0\0\0\x10\0\0\0\0\0\0\0\0\x01", &[b'w'; 30]] },
    Parser { name: "archive", check: archive, samples: &[ARCHIVE] },
    Parser {
        name: "statements",
        check: statements,
        samples: &[b"BEGIN; ALTER TABLE \"a;\" ADD b text DEFAULT E'\\';' /* ; */; DO $a$ ; $a$; SELECT CASE WHEN (1) THEN 2 END; COMMIT"],
    },
    Parser { name: "units", check: units, samples: &[b"1.5 GiB", b"1h 30min", b"250"] },
];

/// A header with integers of one byte, and one entry with empty texts.
const ARCHIVE: &[u8] = b"PGDMP\x01\x0f\0\x01\x01\x01\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\
    \0\x01\0\0\0\x010\0\x010\0\0\0\0\0\x02\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\x01\x03\0";

fn pgoutput(bytes: &[u8]) {
    for charset in ["UTF8", "EUC_JP"].map(Charset::named) {
        drop(Message::decode_streamed(bytes, charset));
        if let Ok(Message::Relation(relation)) = Message::decode(bytes, charset) {
            assert!(relation.columns.len() < bytes.len());
        }
    }
}

fn frames(bytes: &[u8]) {
    let is_whole = matches!((bytes.first(), bytes.len()), (Some(b'w'), 25..) | (Some(b'k'), 18..));
    assert_eq!(Frame::decode(bytes).is_ok(), is_whole);
}

/// A count or a length in the input must not make the result larger than the input.
fn archive(bytes: &[u8]) {
    let found = entries(bytes, Charset::named("UTF8")).unwrap_or_default();
    assert!(found.iter().map(|entry| 1 + entry.dependencies.len()).sum::<usize>() <= bytes.len());
}

/// Each statement, taken by itself, is one statement with the same tokens.
fn statements(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    drop(Alteration::parse(&text));
    for lexer in [false, true].map(|has_escapes| Lexer { has_escapes }) {
        for tokens in lexer.statements(&text) {
            let alone = &text[tokens[0].start..tokens[tokens.len() - 1].end()];
            assert!(lexer.tokens(alone).map(|it| it.text).eq(tokens.iter().map(|it| it.text)), "{alone}");
        }
    }
}

/// Letter case never matters, and a size that is printed reads back as nearly the same.
fn units(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    assert_eq!(parse_duration(&text), parse_duration(&text.to_ascii_uppercase()));
    assert_eq!(parse_size(&text), parse_size(&text.to_ascii_uppercase()));
    if let Some(size) = parse_size(&text).ok().filter(|&size| size < 1 << 61) {
        assert!(parse_size(&format_size(size)).unwrap().abs_diff(size) <= size / 16);
    }
}
