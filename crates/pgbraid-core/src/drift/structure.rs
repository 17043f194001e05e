//! Compares the names, parents and partitions of the tables on the two sides.
//!
//! The sides may be partitioned differently on purpose. So a parent counts only if both sides have a partitioned table
//! of its name.

use std::collections::BTreeSet;

use hashbrown::{HashMap, HashSet};
use serde::Deserialize;

use crate::text::{TableName, ident};

/// A table of either side, and where it stands.
#[derive(Debug, Clone, Default, PartialEq, Eq, Deserialize)]
pub struct Place {
    pub oid: u32,
    pub name: TableName,
    /// The table that it is a partition of.
    pub parent: Option<u32>,
    pub is_partitioned: bool,
    pub is_unlogged: bool,
    /// On the target, whether some subscription writes to it.
    pub is_subscribed: bool,
}

/// A subscribed table, by its OID on each side.
#[derive(Debug, Clone, Copy)]
pub struct Fed {
    pub source: u32,
    pub target: u32,
    /// Whether the target is meant to keep what the source removes, as an archive is.
    pub keeps_removed: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Misplaced<'a> {
    /// The target's table was dropped.
    Missing {
        source: &'a Place,
    },
    Renamed {
        source: &'a Place,
        target: &'a Place,
    },
    /// The source's table, or this partition of it, is unlogged.
    Unlogged {
        source: &'a Place,
    },
    /// Only on the source is the table a partition, at some level, of `parent`.
    Unattached {
        source: &'a Place,
        target: &'a Place,
        parent: &'a TableName,
    },
    /// Only on the target is it one. `parent` is its direct parent there.
    Undetached {
        target: &'a Place,
        parent: &'a TableName,
    },
    /// No subscription writes to this partition, and the source lacks it. That matters only if it holds rows.
    Leftover {
        target: &'a Place,
        parent: &'a TableName,
    },
}

impl<'a> Misplaced<'a> {
    /// The target's table and the name that it should have, if it has another.
    pub fn renaming(&self) -> Option<(&'a Place, &'a TableName)> {
        if let Self::Renamed { source, target } = *self { Some((target, &source.name)) } else { None }
    }
}

struct Side<'a> {
    by_oid: HashMap<u32, &'a Place>,
    by_name: HashMap<&'a TableName, &'a Place>,
}

impl<'a> Side<'a> {
    fn new(places: &'a [Place]) -> Self {
        let by_name = places.iter().map(|place| (&place.name, place)).collect();
        Self { by_oid: places.iter().map(|place| (place.oid, place)).collect(), by_name }
    }

    /// The parents at every level, the nearest first.
    fn ancestors(&self, place: &Place) -> impl Iterator<Item = &'a Place> {
        let parent = |place: &Place| self.by_oid.get(&place.parent?).copied();
        std::iter::successors(parent(place), move |place| parent(place))
    }

    fn is_under(&self, place: &Place, name: &TableName) -> bool {
        self.ancestors(place).any(|ancestor| ancestor.name == *name)
    }

    fn partitions(&self, name: &TableName) -> bool {
        self.by_name.get(name).is_some_and(|place| place.is_partitioned)
    }
}

/// `is_accepted` says whether the user has accepted the differences of the table with this name. That includes the
/// partitions which only the target has.
pub fn misplaced<'a>(
    source: &'a [Place],
    target: &'a [Place],
    fed: &[Fed],
    is_accepted: impl Fn(&TableName) -> bool,
) -> Vec<Misplaced<'a>> {
    let (theirs, ours) = (Side::new(source), Side::new(target));
    let is_meant = |place: &Place| ours.ancestors(place).chain([place]).any(|it| is_accepted(&it.name));
    let (mut found, mut followed_parents) = (Vec::new(), HashSet::new());
    for (fed, &source) in fed.iter().filter_map(|fed| Some((fed, theirs.by_oid.get(&fed.source)?))) {
        let Some(&target) = ours.by_oid.get(&fed.target) else {
            found.push(Misplaced::Missing { source });
            continue;
        };
        let lacks = |place: &&Place| ours.partitions(&place.name) && !ours.is_under(target, &place.name);
        let has_more =
            |place: &&Place| theirs.partitions(&place.name) && !theirs.is_under(source, &place.name);
        if source.name != target.name {
            found.push(Misplaced::Renamed { source, target });
        } else if is_accepted(&source.name) {
            continue;
        } else if let Some(parent) = ours.ancestors(target).next()
            && ours.ancestors(target).any(|it| has_more(&it))
            && !fed.keeps_removed
            && !is_meant(target)
        {
            found.push(Misplaced::Undetached { target, parent: &parent.name });
        } else if let Some(parent) = theirs.ancestors(source).find(lacks) {
            found.push(Misplaced::Unattached { source, target, parent: &parent.name });
        }
        if !fed.keeps_removed {
            followed_parents.extend(theirs.ancestors(source).map(|parent| &parent.name));
        }
    }

    let fed_sources: HashSet<u32> = fed.iter().map(|fed| fed.source).collect();
    for source in source.iter().filter(|place| place.is_unlogged && !is_accepted(&place.name)) {
        if theirs.ancestors(source).chain([source]).any(|place| fed_sources.contains(&place.oid)) {
            found.push(Misplaced::Unlogged { source });
        }
    }

    // If the source has dropped a table's last partition, no subscribed table leads to it any more.
    let with_partitions: HashSet<u32> = source.iter().filter_map(|place| place.parent).collect();
    let is_emptied = |name| theirs.partitions(name) && !with_partitions.contains(&theirs.by_name[name].oid);
    let is_archive = !fed.is_empty() && fed.iter().all(|fed| fed.keeps_removed);
    for target in target.iter().filter(|place| !place.is_partitioned && !is_archive) {
        let Some(parent) = ours.ancestors(target).next() else { continue };
        let is_written = ours.ancestors(target).chain([target]).any(|place| place.is_subscribed);
        let lacks_it = |parent: &'a Place| {
            (followed_parents.contains(&parent.name) || is_emptied(&parent.name))
                && !theirs.by_name.get(&target.name).is_some_and(|it| theirs.is_under(it, &parent.name))
        };
        if !is_written && ours.ancestors(target).any(lacks_it) && !is_meant(target) {
            found.push(Misplaced::Leftover { target, parent: &parent.name });
        }
    }
    found
}

/// The statements that give the target's tables their new names. Each pair is a table and its new name. `all` are
/// the target's tables.
pub fn renames(tables: &[(&Place, &TableName)], all: &[Place]) -> Vec<String> {
    let schemas: BTreeSet<&String> = tables.iter().map(|(_, wanted)| &wanted.schema).collect();
    let unknown = schemas.into_iter().filter(|schema| all.iter().all(|place| place.name.schema != **schema));
    let mut statements: Vec<String> =
        unknown.map(|schema| format!("CREATE SCHEMA IF NOT EXISTS {};", ident(schema))).collect();
    let mut rename = |from: &TableName, to: &TableName| {
        if from.schema != to.schema {
            statements.push(format!("ALTER TABLE {from} SET SCHEMA {};", ident(&to.schema)));
        }
        if from.table != to.table {
            let moved = TableName::new(&to.schema, &from.table);
            statements.push(format!("ALTER TABLE {moved} RENAME TO {};", ident(&to.table)));
        }
    };
    // A table whose name another one needs gives it up first.
    let wanted: HashSet<&TableName> = tables.iter().map(|(_, wanted)| *wanted).collect();
    let spare = |place: &Place| match wanted.contains(&place.name) {
        true => TableName::new(&place.name.schema, format!("pgbraid_renamed_{}", place.oid)),
        false => place.name.clone(),
    };
    all.iter().for_each(|place| rename(&place.name, &spare(place)));
    tables.iter().for_each(|(place, wanted)| rename(&spare(place), wanted));
    statements
}

#[cfg(test)]
mod tests {
    use super::*;

    fn place(oid: u32, name: &str, parent: Option<u32>) -> Place {
        Place {
            oid,
            name: TableName::new("s", name),
            parent,
            is_partitioned: name == "root",
            ..Place::default()
        }
    }

    const FED: [Fed; 1] = [Fed { source: 2, target: 2, keeps_removed: false }];

    #[test]
    fn a_parent_counts_only_if_both_sides_have_it() {
        let source = [place(1, "root", None), place(2, "a", Some(1))];
        assert_eq!(misplaced(&source, &[place(2, "a", None)], &FED, |_| false), []);
        let target = [place(1, "root", None), place(2, "a", None)];
        assert!(matches!(misplaced(&source, &target, &FED, |_| false)[..], [Misplaced::Unattached { .. }]));
    }

    #[test]
    fn a_partition_that_only_the_target_has_can_be_accepted_through_its_parent() {
        let source = [place(1, "root", None), place(2, "a", Some(1))];
        let target = [source[0].clone(), source[1].clone(), place(3, "old", Some(1))];
        assert!(matches!(misplaced(&source, &target, &FED, |_| false)[..], [Misplaced::Leftover { .. }]));
        assert_eq!(misplaced(&source, &target, &FED, |name| name.table == "root"), []);
    }

    #[test]
    fn tables_trade_names_by_way_of_spare_ones() {
        let (a, b) = (place(1, "a", None), place(2, "b", None));
        let expected = [
            r#"ALTER TABLE "s"."a" RENAME TO "pgbraid_renamed_1";"#,
            r#"ALTER TABLE "s"."b" RENAME TO "pgbraid_renamed_2";"#,
            r#"ALTER TABLE "s"."pgbraid_renamed_1" RENAME TO "b";"#,
            r#"ALTER TABLE "s"."pgbraid_renamed_2" RENAME TO "a";"#,
        ];
        assert_eq!(renames(&[(&a, &b.name), (&b, &a.name)], &[a.clone(), b.clone()]), expected);
    }
}
