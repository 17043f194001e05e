//! Fuzzes the parser that `PGBRAID_PARSER` names, and puts its samples into `PGBRAID_CORPUS`. `scripts/fuzz` sets both.
#![no_main]

#[path = "../crates/pgbraid-core/tests/parsers/properties.rs"]
mod properties;

use std::sync::LazyLock;
use std::{env, fs};

use properties::{PARSERS, Parser};

static PARSER: LazyLock<&Parser> = LazyLock::new(|| {
    let name = env::var("PGBRAID_PARSER").unwrap_or_default();
    PARSERS.iter().find(|parser| parser.name == name).expect("PGBRAID_PARSER names a parser")
});

libfuzzer_sys::fuzz_target!(
    init: {
        let corpus = env::var("PGBRAID_CORPUS").expect("PGBRAID_CORPUS names a folder");
        for (number, sample) in PARSER.samples.iter().enumerate() {
            fs::write(format!("{corpus}/sample-{number}"), sample).expect("the corpus can be written");
        }
    },
    |bytes: &[u8]| (PARSER.check)(bytes)
);
