//! Keeps a `DROP` from taking more with it on the target than it took on the source.
//!
//! `CASCADE` and partitions reach what only the target has. `DROP OWNED` reaches what the source has given to another
//! role by `REASSIGN OWNED`, which fires no event trigger.

use hashbrown::HashSet;
use pgbraid_core::Problem;
use pgbraid_core::ddl::Ddl;
use pgbraid_core::text::list;
use serde::Deserialize;

use crate::pg::{Db, Kind, Result};

#[derive(Deserialize, PartialEq, Eq, Hash)]
struct Object {
    /// Its catalog, its OID and its column's number.
    address: (u32, u32, i32),
    identity: String,
}

/// The tables, the columns that depend on another object, and for `DROP OWNED` all that has an owner.
pub struct Endangered(Vec<Object>);

impl Endangered {
    pub fn read(db: &mut Db, ddl: &Ddl) -> Result<Self> {
        let sql = "SELECT ARRAY[classid::int8, objid::int8, objsubid] AS address, identity FROM (
                     SELECT tableoid, oid, 0 FROM pg_class WHERE oid >= 16384 AND relkind IN ('r', 'p') AND relpersistence <> 't'
                     UNION
                     SELECT classid, objid, objsubid FROM pg_depend JOIN pg_class c ON c.oid = objid AND relkind IN ('r', 'p')
                     WHERE classid = 'pg_class'::regclass AND objid >= 16384 AND objsubid > 0 AND relpersistence <> 't'
                     UNION
                     SELECT classid, objid, 0 FROM pg_shdepend JOIN pg_database d ON d.oid = dbid AND datname = current_database()
                     WHERE $1 AND deptype = 'o' AND classid <> 'pg_default_acl'::regclass
                   ) object(classid, objid, objsubid), pg_identify_object(classid, objid, objsubid) WHERE identity IS NOT NULL";
        let is_by_owner = ddl.tag == "DROP OWNED";
        Ok(Self(if ddl.tag.starts_with("DROP ") {
            db.rows(sql, &[&is_by_owner.to_string()])?
        } else {
            Vec::new()
        }))
    }

    /// Fails if an object is gone that the source has not dropped.
    pub fn require_kept(self, db: &mut Db, ddl: &Ddl) -> Result<()> {
        let left: HashSet<_> = Self::read(db, ddl)?.0.into_iter().map(|it| it.address).collect();
        let is_lost = |&&Object { address: (catalog, oid, column), ref identity }: &&Object| {
            let goes_with_table = column > 0 && !left.contains(&(catalog, oid, 0));
            !left.contains(&(catalog, oid, column)) && !goes_with_table && !ddl.has_dropped(identity)
        };
        let lost = list(self.0.iter().filter(is_lost).map(|it| &it.identity));
        if lost.is_empty() {
            return Ok(());
        }
        let hint = match &*ddl.tag {
            "DROP OWNED" => {
                "REASSIGN OWNED is not replicated. If the source has run it, run it on the target too."
            }
            _ => "Drop those objects yourself. To keep them, move or detach them.",
        };
        let message = format!("the statement would also drop {lost}, which it has not dropped on the source");
        Err(Kind::Blocked.because(Problem::new(message).hint(hint)))
    }
}
