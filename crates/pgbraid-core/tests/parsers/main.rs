//! Gives the hand-written parsers damaged input, and input that is far too long or too deeply nested.

mod properties;

use pgbraid_core::ddl::Lexer;
use pgbraid_core::schema::entries;
use pgbraid_core::text::{Charset, parse_duration};
use properties::PARSERS;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, failure_persistence: None, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn damaged_samples_keep_each_parsers_property(sample: Index, edits in prop::collection::vec(any::<(Index, Index, u8)>(), 0..4)) {
        for parser in &PARSERS {
            let mut bytes = sample.get(parser.samples).to_vec();
            for (place, other, byte) in &edits {
                let (at, copied) = (place.index(bytes.len()), *other.get(&bytes));
                match byte % 4 {
                    0 => bytes.truncate(at + 1),
                    1 => bytes.insert(at, copied),
                    2 => bytes[at] = copied,
                    _ => bytes[at] = *byte,
                }
            }
            println!("{} gets {:?}", parser.name, bytes.escape_ascii().to_string());
            (parser.check)(&bytes);
        }
    }
}

#[test]
fn the_sample_archive_is_valid() {
    assert_eq!(entries(PARSERS[2].samples[0], Charset::named("UTF8")).map(|all| all.len()), Ok(1));
}

#[test]
fn no_parser_recurses_on_nesting() {
    for opening in ["(", "/*", "CASE "] {
        let text = opening.repeat(200_000) + "; SELECT 1";
        assert_eq!(Lexer { has_escapes: false }.statements(&text).count(), 1);
    }
    assert!(parse_duration(&"1d".repeat(200_000)).is_err());
}
