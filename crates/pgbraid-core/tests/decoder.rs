//! Gives the decoder and the engine bytes that no server would send.

use std::time::Duration;

use pgbraid_core::Lsn;
use pgbraid_core::apply::{
    Action, DecodeOptions, Description, Engine, Event, Limits, Lookup, Spool, SpoolError, Start, TableFilter,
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

#[derive(Debug)]
struct NoSpool;

impl Spool for NoSpool {
    fn write(&mut self, _: Xid, _: u64, _: &[u8]) -> Result<(), SpoolError> {
        Err("no spool".into())
    }

    fn read(&mut self, _: Xid, _: u64, _: &mut [u8]) -> Result<(), SpoolError> {
        Err("no spool".into())
    }

    fn truncate(&mut self, _: Xid, _: u64) {}
}

fn describe(relation: &Relation) -> Event {
    let columns = ["a", "b"].map(|name| TargetColumn { name: name.into(), ..TargetColumn::default() });
    let name = relation.name.clone();
    let target = TargetTable {
        name: name.clone(),
        kind: "r".into(),
        columns: columns.into(),
        ..TargetTable::default()
    };
    Event::Described(
        relation.oid,
        Box::new(Description { target: Some(target), name, ..Description::default() }),
    )
}

/// The number of messages after which the engine still wants input.
fn accepted(messages: &[Vec<u8>]) -> usize {
    let options = DecodeOptions {
        format: Format::Text,
        charset: Charset::named("UTF8"),
        policy: Default::default(),
        tables: [(1, TableFilter::Applied { start: Lsn(0), coverage: Coverage::Whole })]
            .into_iter()
            .collect(),
        tolerances: Default::default(),
        partitions: None,
        refreshed_at: Lsn(0),
        skip: None,
        ddl: None,
        altered_types: Vec::new(),
    };
    let start = Start {
        options,
        lsn: Lsn(0),
        allowed: Lsn(0),
        resume: None,
        prepared: Vec::new(),
        out_of_order: Vec::new(),
        replay_through: None,
    };
    let mut engine = Engine::new(Limits::for_apply(64 << 20, 1, false), start, Box::new(NoSpool));
    let is_accepted = |message: &&Vec<u8>| {
        engine.receive([b"w", &[0; 24][..], message].concat());
        while let Some(action) = engine.poll(Duration::ZERO) {
            if let Action::LookUp(Lookup::Relation { relation, .. }) = action {
                engine.handle(describe(&relation), Duration::ZERO);
            }
        }
        engine.wants_input()
    };
    messages.iter().take_while(is_accepted).count()
}

#[test]
fn a_change_needs_a_transaction_and_a_relation_message() {
    assert_eq!(accepted(&[RELATION, UPDATE].map(Vec::from)), 1);
    assert_eq!(accepted(&[BEGIN, UPDATE].map(Vec::from)), 1);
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
    #![proptest_config(ProptestConfig { cases: 5000, failure_persistence: None, rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..ProptestConfig::default() })]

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
