//! Connection strings, and the one list of their options that are secret.

use crate::connect::{owned, parse};

/// libpq's options that hold a secret. They never go into a message or another program's arguments.
pub const SECRET_OPTIONS: [&str; 5] =
    ["password", "sslpassword", "oauth_client_secret", "scram_client_key", "scram_server_key"];

/// Whether libpq can read this connection string, URI or bare database name.
///
/// The reason for a failure is not returned, since libpq quotes the text and so may quote a password.
pub(crate) fn check_conninfo(conninfo: &str) -> bool {
    let is_database_name = !conninfo.contains(['=', '\0']) && !conninfo.contains("://");
    is_database_name || parse(conninfo).is_some()
}

/// The database that a connection string names, itself or through `PGDATABASE`.
pub fn database_of(conninfo: &str) -> Option<String> {
    let Some(options) = parse(conninfo) else { return Some(conninfo.into()) };
    let given = |name: &str| options.iter().find(|(key, _)| key == name).map(|(_, value)| value.clone());
    // A service file would come before the environment.
    given("dbname").or_else(|| std::env::var("PGDATABASE").ok().filter(|_| given("service").is_none()))
}

/// A connection string with its secrets taken out. It does not implement `Debug`, which would print them.
pub struct SplitConninfo {
    pub public: String,
    pub secrets: Vec<(String, String)>,
}

impl SplitConninfo {
    /// Splits a string, after adding `overrides` to it.
    pub fn new(conninfo: &str, overrides: &[(&str, &str)]) -> Self {
        let mut options = parse(conninfo).unwrap_or_else(|| owned(&[("dbname", conninfo)]));
        options.extend(owned(overrides));
        let secrets = options.extract_if(.., |(key, _)| SECRET_OPTIONS.contains(&key.as_str())).collect();
        let written = |(key, value): &(String, String)| {
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_.,:/@".contains(&byte);
            match !value.is_empty() && value.bytes().all(is_plain) {
                true => format!("{key}={value}"),
                false => format!("{key}='{}'", value.replace('\\', "\\\\").replace('\'', "\\'")),
            }
        };
        Self { public: options.iter().map(written).collect::<Vec<_>>().join(" "), secrets }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_secret_leaves_the_string() {
        let secrets = SECRET_OPTIONS.map(|key| format!(r"{key}='hush\' user=\'b'")).join(" ");
        let split = SplitConninfo::new(&format!(r"host=db1 {secrets} dbname='a \'b'"), &[("port", "7")]);
        assert_eq!(split.public, r"dbname='a \'b' host=db1 port=7");
        assert_eq!(split.secrets.len(), SECRET_OPTIONS.len());
    }
}
