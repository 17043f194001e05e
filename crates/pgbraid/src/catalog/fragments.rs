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

const NO_SCHEMAS: &str = "(SELECT 0::oid AS oid, 0::oid AS pnpubid, 0::oid AS pnnspid WHERE false)";

/// Fills in the placeholders of a catalog query.
///
/// | Placeholder | Stands for |
/// |---|---|
/// | `{tree}` | See [`TREE`] |
/// | `{has_identity_index}` | Whether an index is the replica identity of the table `c` |
/// | `{is_identity_index}`, `{is_leaf_identity_index}` | Whether `i` is that index of the table `c`, or of `leaf` |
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
        .replace("{has_identity_index}", HAS_IDENTITY_INDEX)
        .replace("{is_identity_index}", &is_identity("c"))
        .replace("{is_leaf_identity_index}", &is_identity("leaf"))
        .replace("{schemas}", schemas)
        .replace("{filter}", filter)
        .replace("{list}", list)
}
