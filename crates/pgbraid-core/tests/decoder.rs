//! The decoder and the assembler meet bytes that no server would send.

use pgbraid_core::Lsn;
use pgbraid_core::apply::{
    Assembler, Catalog, DecodeOptions, Description, TableFilter, Unavailable, XactScope,
};
use pgbraid_core::protocol::{Cell, DecodeError, Format, Frame, Message, Relation, Xid};
use pgbraid_core::relation::{Coverage, TargetColumn, TargetTable};
use pgbraid_core::text::Charset;
use proptest::prelude::*;

const BEGIN: &[u8] = b"B\0\0\0\0\0\0\0\x10\0\0\0\0\0\0\0\0\0\0\0\x07";
const RELATION: &[u8] =
    b"R\0\0\0\x01s\0t\0d\0\x02\x01a\0\0\0\0\x19\xff\xff\xff\xff\0b\0\0\0\0\x19\xff\xff\xff\xff";
const UPDATE: &[u8] = b"U\0\0\0\x01K\0\x02t\0\0\0\x011nN\0\x02t\0\0\0\x0222u";
const TRUNCATE: &[u8] = b"T\0\0\0\x01\x02\0\0\0\x01";
const COMMIT: &[u8] = b"C\0\0\0\0\0\0\0\0\x10\0\0\0\0\0\0\0\x20";
const STREAM: [&[u8]; 5] = [BEGIN, RELATION, UPDATE, TRUNCATE, COMMIT];

struct TwoColumns;

impl Catalog for TwoColumns {
    fn rolled_back(&mut self, _: &[Xid]) -> Result<Option<Vec<Xid>>, Unavailable> {
        Err(Unavailable)
    }

    fn describe(&mut self, relation: &Relation, _: Option<Lsn>) -> Result<Description, Unavailable> {
        let columns = ["a", "b"].map(|name| TargetColumn { name: name.into(), ..TargetColumn::default() });
        let name = relation.name.clone();
        let target = TargetTable {
            name: name.clone(),
            kind: "r".into(),
            columns: columns.into(),
            ..TargetTable::default()
        };
        Ok(Description { target: Some(target), details: Default::default(), name })
    }
}

/// The number of messages that the assembler accepts.
fn accepted(messages: &[Vec<u8>]) -> usize {
    let mut assembler = Assembler::new(DecodeOptions {
        format: Format::Text,
        charset: Charset::named("UTF8"),
        policy: Default::default(),
        tables: [(1, TableFilter::Applied { start: Lsn(0), coverage: Coverage::Whole })]
            .into_iter()
            .collect(),
        surveyed: Lsn(0),
        skip: None,
    });
    let scope = &mut XactScope::committed(Lsn(16));
    let decoded = messages.iter().map_while(|message| Message::decode(message, Charset::named("UTF8")).ok());
    decoded.map_while(|message| assembler.feed(message, Some(scope), &mut TwoColumns).ok()).count()
}

#[test]
fn an_update_keeps_its_old_key_and_its_unchanged_marker() {
    let Ok(Message::Row { old: Some(old), new: Some(new), .. }) =
        Message::decode(UPDATE, Charset::named("UTF8"))
    else {
        panic!("not an update");
    };
    assert_eq!(old.cells().collect::<Vec<_>>(), [Cell::Value(b"1"), Cell::Null]);
    assert_eq!(new.cells().collect::<Vec<_>>(), [Cell::Value(b"22"), Cell::Unchanged]);
    assert_eq!(accepted(&STREAM.map(Vec::from)), STREAM.len());
}

#[test]
fn a_cut_message_is_an_error_that_names_the_field() {
    for message in [RELATION, UPDATE, TRUNCATE, COMMIT] {
        for length in 0..message.len() {
            assert!(matches!(
                Message::decode(&message[..length], Charset::named("UTF8")),
                Err(DecodeError::Short(_))
            ));
        }
    }
    assert_eq!(
        Message::decode(&UPDATE[..12], Charset::named("UTF8")),
        Err(DecodeError::Short("column value"))
    );
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 5000, failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn any_bytes_decode_or_fail_without_a_panic(kind in "[BCRYIUDTMOSEcAbPpKrwk]|.", rest in prop::collection::vec(0..4u8, 0..60)) {
        let bytes = [kind.as_bytes(), &rest].concat();
        let known = |kinds: &str| kinds.contains(&kind);
        prop_assert!(Frame::decode(&bytes).is_err() || known("wk"));
        prop_assert!(Message::decode(&bytes, Charset::named("EUC_JP")).is_err() || known("BCRYIUDTMOSEcAbPpKr"));
        prop_assert!(Message::decode_streamed(&bytes, Charset::named("UTF8")).is_err() || known("BCRYIUDTMOSEcAbPpKr"));
    }

    #[test]
    fn damage_affects_no_earlier_message(damage in prop::collection::vec((0..5usize, any::<prop::sample::Index>(), any::<u8>()), 1..4)) {
        let mut messages = STREAM.map(Vec::from);
        for (message, place, byte) in &damage {
            *place.get_mut(&mut messages[*message]) = *byte;
        }
        prop_assert!(Some(accepted(&messages)) >= damage.iter().map(|(message, ..)| *message).min());
    }
}
