//! The SQLSTATEs that pgbraid reacts to, under the names in PostgreSQL's appendix of error codes.

pub const PRIVILEGE_NOT_REVOKED: &str = "01006";
pub const PRIVILEGE_NOT_GRANTED: &str = "01007";
pub const CONNECTION_REJECTED: &str = "08004";
pub const CONNECTION_FAILURE: &str = "08006";
pub const INVALID_PARAMETER_VALUE: &str = "22023";
pub const NOT_NULL_VIOLATION: &str = "23502";
pub const FOREIGN_KEY_VIOLATION: &str = "23503";
pub const UNIQUE_VIOLATION: &str = "23505";
pub const CHECK_VIOLATION: &str = "23514";
pub const EXCLUSION_VIOLATION: &str = "23P01";
pub const READ_ONLY_SQL_TRANSACTION: &str = "25006";
pub const DEPENDENT_OBJECTS_STILL_EXIST: &str = "2BP01";
pub const INVALID_SCHEMA_NAME: &str = "3F000";
pub const DEADLOCK_DETECTED: &str = "40P01";
pub const INSUFFICIENT_PRIVILEGE: &str = "42501";
pub const UNDEFINED_COLUMN: &str = "42703";
pub const UNDEFINED_OBJECT: &str = "42704";
pub const DUPLICATE_OBJECT: &str = "42710";
pub const DUPLICATE_FUNCTION: &str = "42723";
pub const WRONG_OBJECT_TYPE: &str = "42809";
pub const UNDEFINED_FUNCTION: &str = "42883";
pub const UNDEFINED_TABLE: &str = "42P01";
pub const DUPLICATE_SCHEMA: &str = "42P06";
pub const DUPLICATE_TABLE: &str = "42P07";
pub const INVALID_TABLE_DEFINITION: &str = "42P16";
pub const TOO_MANY_CONNECTIONS: &str = "53300";
pub const CONFIGURATION_LIMIT_EXCEEDED: &str = "53400";
pub const OBJECT_NOT_IN_PREREQUISITE_STATE: &str = "55000";
pub const OBJECT_IN_USE: &str = "55006";
pub const LOCK_NOT_AVAILABLE: &str = "55P03";
pub const ADMIN_SHUTDOWN: &str = "57P01";
pub const INTERNAL_ERROR: &str = "XX000";

/// Whether an error may pass without anyone's help: a lost connection, a deadlock, a shutdown or a busy object.
pub fn is_transient(code: &str) -> bool {
    ["08", "40", "57"].iter().any(|class| code.starts_with(class))
        || matches!(code, LOCK_NOT_AVAILABLE | OBJECT_IN_USE | TOO_MANY_CONNECTIONS)
}

pub fn is_data_exception(code: &str) -> bool {
    code.starts_with("22")
}
