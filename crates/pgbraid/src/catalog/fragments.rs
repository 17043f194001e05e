//! The pieces of SQL that several catalog queries share, and that hide the differences between server versions.

use crate::pg::Db;

/// Defines `tree(root, oid)`: each table in `$1` and all its partitions. Unlike `pg_partition_tree`, it takes no lock.
const TREE: &str = "
    tree(root, oid) AS (
        SELECT oid, oid FROM unnest($1::oid[]) oid
        UNION ALL
        SELECT t.root, c.oid FROM tree t JOIN pg_inherits i ON i.inhparent = t.oid
        JOIN pg_class c ON c.oid = i.inhrelid AND c.relispartition
    )";

const HAS_IDENTITY_INDEX: &str = "EXISTS (SELECT FROM pg_index i WHERE i.indrelid = c.oid AND i.indimmediate AND i.indisvalid AND {is_identity_index})";

const HAS_OTHER_IDENTITY: &str = "
    leaf.relkind = 'r' AND leaf.relreplident <> 'f' AND EXISTS (
        SELECT FROM pg_index i WHERE i.indrelid = leaf.oid AND {is_leaf_identity_index}
        AND (c.relreplident = 'f'
             OR NOT ARRAY(SELECT attname FROM pg_index i
                          JOIN pg_attribute ON attrelid = c.oid AND attnum = ANY (i.indkey[0:i.indnkeyatts - 1])
                          WHERE i.indrelid = c.oid AND i.indimmediate AND {is_identity_index})
                 <@ ARRAY(SELECT attname FROM pg_attribute
                          WHERE attrelid = leaf.oid AND attnum = ANY (i.indkey[0:i.indnkeyatts - 1]))))";

const TYPE_PARTS: &str = "
    WITH RECURSIVE part(oid, depth) AS (
        SELECT a.atttypid, 0
        UNION
        SELECT inside.oid, depth + 1 FROM part, LATERAL (SELECT * FROM pg_type WHERE oid = part.oid OFFSET 0) t, LATERAL (
            SELECT t.typbasetype UNION ALL SELECT t.typelem
            UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
            UNION ALL SELECT rngsubtype FROM pg_range WHERE t.typtype IN ('r', 'm') AND t.oid IN (rngtypid, rngmultitypid)
        ) inside(oid) WHERE inside.oid >= 16384)
    SELECT oid, max(depth) AS depth FROM part WHERE oid >= 16384 GROUP BY oid";

/// Other tables do not count as dependents, and nor does a sequence that one of them uses.
const DEPENDENTS: &str = "
    dependent(classid, objid) AS (
        SELECT 'pg_class'::regclass::oid, unnest($1::oid[])
        UNION
        SELECT next.* FROM dependent it, LATERAL (
            SELECT classid, objid FROM pg_depend d WHERE (refclassid, refobjid) = (it.classid, it.objid) AND NOT EXISTS (
                SELECT FROM pg_class WHERE (tableoid, oid) = (d.classid, d.objid) AND (relkind IN ('r', 'p') OR relkind = 'S' AND EXISTS (
                    SELECT FROM pg_depend JOIN pg_attrdef a ON (a.tableoid, a.oid) = (classid, objid)
                    WHERE (refclassid, refobjid) = (d.classid, d.objid) AND adrelid <> ALL ($1::oid[]))))
            UNION ALL
            SELECT 'pg_class'::regclass, ev_class FROM pg_rewrite WHERE (tableoid, oid) = (it.classid, it.objid) AND ev_type = '1'
        ) next)";

const NO_SCHEMAS: &str = "(SELECT 0::oid AS oid, 0::oid AS pnpubid, 0::oid AS pnnspid WHERE false)";

/// Fills in the placeholders of a catalog query.
///
/// | Placeholder | Stands for |
/// |---|---|
/// | `{tree}` | See [`TREE`] |
/// | `{dependents}` | Defines `dependent(classid, objid)`: the tables in `$1`, and all that cannot exist without them |
/// | `{has_identity_index}` | Whether an index is the replica identity of the table `c` |
/// | `{is_identity_index}`, `{is_leaf_identity_index}` | Whether `i` is that index of the table `c`, or of `leaf` |
/// | `{has_other_identity}` | Whether changes to `leaf` would lack columns of the replica identity of its root `c` |
/// | `{type_parts}` | A query for the `oid` and `depth` of each user's type that the column `a` is made of |
/// | `{schemas}` | `pg_publication_namespace`, which PostgreSQL 14 lacks |
/// | `{filter}`, `{list}` | The row filter and the column list of `r`, a row of `pg_publication_rel` |
pub fn expand(sql: &str, db: &Db) -> String {
    let is_identity = |table| {
        format!("CASE {table}.relreplident WHEN 'd' THEN i.indisprimary WHEN 'i' THEN i.indisreplident END")
    };
    let [schemas, filter, list] = match db.version() >= 150_000 {
        true => ["pg_publication_namespace", "r.prqual", "r.prattrs::int2[]"],
        false => [NO_SCHEMAS, "NULL", "NULL::int2[]"],
    };
    sql.replace("{tree}", TREE)
        .replace("{dependents}", DEPENDENTS)
        .replace("{type_parts}", TYPE_PARTS)
        .replace("{has_other_identity}", HAS_OTHER_IDENTITY)
        .replace("{has_identity_index}", HAS_IDENTITY_INDEX)
        .replace("{is_identity_index}", &is_identity("c"))
        .replace("{is_leaf_identity_index}", &is_identity("leaf"))
        .replace("{schemas}", schemas)
        .replace("{filter}", filter)
        .replace("{list}", list)
}
