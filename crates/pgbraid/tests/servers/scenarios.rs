//! Runs each file in `scenarios/` live, as a backlog, with the least memory, and through the copy.
//!
//! A file is a `psql` script in sections, each started by a line such as `--- changes`:
//!
//! | Section | Runs |
//! |---|---|
//! | `both` | on both databases |
//! | `source`, `target` | on that one, afterwards |
//! | `changes` | on the source, once the subscription exists |
//!
//! The subscription follows all of the source's publications, or one of all tables if it has none.
//! Every table must end up equal, unless the source has views in the schema `compare`: then each
//! must equal the target's view of that name. `\if :copied` tests whether the changes reach this target through
//! the copy. `\if :row_filters` and the other names in [`FEATURES`] test whether the source has that feature.

use std::path::Path;

use crate::support::{Db, Fixture};

const FOLDER: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/servers/scenarios");

/// The `psql` variables for features that older sources lack, and the version that has each.
const FEATURES: [(&str, u32); 2] = [("row_filters", 15), ("published_generated_columns", 18)];

struct Scenario {
    text: String,
    /// The commands that set the variables of [`FEATURES`] that the text uses.
    variables: String,
}

impl Scenario {
    fn load(name: &str, source: &Db) -> Self {
        let text = std::fs::read_to_string(Path::new(FOLDER).join(name).with_extension("sql")).unwrap();
        let mut variables = String::new();
        for variable in text.lines().filter_map(|line| line.strip_prefix("\\if :")) {
            let is_supported = match FEATURES.iter().find(|(known, _)| *known == variable) {
                Some((_, since)) => source.supports(&variable.replace('_', " "), *since),
                // psql would take an unknown variable for false, and skip in silence.
                None if variable == "copied" || text.contains(&format!("AS {variable}")) => continue,
                None => panic!("{name} tests the unknown variable {variable}"),
            };
            variables += &format!("\\set {variable} {is_supported}\n");
        }
        Self { text, variables }
    }

    fn run(&self, db: &Db, sections: &[&str], is_copied: bool) {
        let mut script = format!("\\set copied {is_copied}\n{}", self.variables);
        for section in self.text.split("\n--- ").skip(1) {
            let (name, sql) = section.split_once('\n').expect("a section has lines");
            assert!(["both", "source", "target", "changes"].contains(&name), "unknown section {name}");
            if sections.contains(&name) {
                script += &format!("{sql}\n");
            }
        }
        db.script(&script);
    }

    fn subscribe(&self, base: &Fixture, name: &str) -> Fixture {
        let target = Db::from(base.target_server().create_database("").unwrap());
        target.run("CREATE SCHEMA compare");
        self.run(&target, &["both", "target"], name == "copied");
        base.another(name, &base.source, &target)
    }
}

fn compare(f: &Fixture) {
    println!("comparing {}", f.subscriber.name);
    let views = f.source.rows("SELECT viewname FROM pg_views WHERE schemaname = 'compare'");
    if views.is_empty() {
        f.assert_equal(&[]);
    }
    for view in views {
        f.assert_same(&format!("SELECT ROW(v.*)::text FROM compare.{view} v ORDER BY 1"));
    }
}

fn check(name: &str) {
    let mut base = Fixture::unpublished("CREATE SCHEMA compare");
    let scenario = Scenario::load(name, &base.source);
    scenario.run(&base.source, &["both", "source"], false);
    match &base.source.rows("SELECT pubname FROM pg_publication")[..] {
        [] => base.publish("FOR ALL TABLES"),
        names => base.flags.push(format!("--publication={}", names.join(","))),
    }
    let [mut live, backlog, cramped, copied] =
        ["live", "backlog", "cramped", "copied"].map(|name| scenario.subscribe(&base, name));
    backlog.catch_up(&[]);
    cramped.catch_up(&[]);
    live.follow(&["--exit-on-error"]);
    scenario.run(&base.source, &["changes"], false);
    live.wait();
    compare(&live);
    live.stop();
    for (f, flags) in [(backlog, &[][..]), (cramped, &["--memory=1MB", "--writers=8"]), (copied, &[])] {
        f.catch_up(flags);
        compare(&f);
    }
}

macro_rules! scenarios {
    ($($name:ident)*) => {
        $(#[test] fn $name() { check(stringify!($name)); })*

        #[test]
        fn every_file_is_run() {
            let stem = |file: std::fs::DirEntry| file.path().file_stem().unwrap().to_str().unwrap().to_owned();
            let mut files: Vec<String> = std::fs::read_dir(FOLDER).unwrap().flatten().map(stem).collect();
            files.sort();
            assert_eq!(files, [$(stringify!($name)),*]);
        }
    };
}

scenarios! {
    binary_types
    column_layouts
    deferrable_keys
    filters_and_column_lists
    foreign_keys_and_truncates
    full_identity
    generated_and_identity_columns
    identifiers
    inheritance
    key_changes
    loose_keys
    no_binary_form
    partial_publish_lists
    partitions
    partitions_via_root
    search_path
    second_unique_indexes
    text_types
    triggers
    unchanged_toast
    uneven_filters
    widest_tables
}
