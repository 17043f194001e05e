//! Rewrites a connection string, as people paste it, into one that libpq reads in the same sense.
//!
//! libpq's own errors quote the text, which may hold a password. The causes here quote only the name of an option, and
//! only if it cannot be a piece of a secret.

use crate::connect::parse;
use crate::conninfo::SECRET_OPTIONS;

/// The names that other drivers have for libpq's options.
const OTHER_NAMES: [(&str, &str); 7] = [
    ("database", "dbname"),
    ("username", "user"),
    ("server", "host"),
    ("hostname", "host"),
    ("pwd", "password"),
    ("applicationname", "application_name"),
    ("connecttimeout", "connect_timeout"),
];
const SCHEMES: [&str; 2] = ["postgresql", "postgres"];

/// Returns a connection string, URI or database name that libpq accepts, or the reason why there is none.
pub fn tidy_conninfo(text: &str) -> Result<String, String> {
    let text = without_wrapping(text);
    let scheme = text.split_once("://").filter(|(scheme, _)| !scheme.contains('='));
    let tidy = match scheme {
        Some((scheme, rest)) => uri(scheme, rest)?,
        None if text.contains('=') => keywords(text)?,
        None => return Ok(text.into()),
    };
    let cause = "libpq cannot read it; look at the brackets of an IPv6 address, and for a zero byte";
    parse(&tidy).map(|_| tidy).ok_or(cause.into())
}

/// Removes white space and quotes around the whole text, such as a file from Windows or a `.env` file leaves.
fn without_wrapping(text: &str) -> &str {
    let text = text.trim_start_matches('\u{feff}').trim_start().trim_end_matches(['\r', '\n']);
    let text = if text.trim_end().ends_with('\\') { text } else { text.trim_end() };
    let inside = |quote: char| text.strip_prefix(quote)?.strip_suffix(quote);
    inside('"').or(inside('\'')).unwrap_or(text)
}

/// Gives options libpq's names, one after another.
#[derive(Default)]
struct Names {
    /// What follows a secret may be the rest of it.
    follows_secret: bool,
}

impl Names {
    fn next(&mut self, name: &str) -> Result<String, String> {
        let name = name.to_ascii_lowercase();
        let known = OTHER_NAMES.iter().find(|(other, _)| *other == name).map_or(&*name, |(_, known)| known);
        let is_word =
            !name.is_empty() && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
        if is_word && parse(&format!("{known}=x")).is_some() {
            self.follows_secret |= SECRET_OPTIONS.contains(&known);
            return Ok(known.into());
        }
        Err(match is_word && !self.follows_secret {
            true => format!("libpq has no option \"{name}\""),
            false if self.follows_secret => {
                "something after the password is not one of libpq's options".into()
            }
            false => "something before an = is not the name of an option".into(),
        })
    }
}

/// The form `host=db1 dbname=shop`.
fn keywords(mut rest: &str) -> Result<String, String> {
    let is_space = |character: char| character.is_ascii_whitespace();
    let (mut names, mut options) = (Names::default(), Vec::<(String, &str)>::new());
    while !rest.is_empty() {
        let (name, after) = rest.split_at(rest.find(|it| it == '=' || is_space(it)).unwrap_or(rest.len()));
        let Some(after) = after.trim_start_matches(is_space).strip_prefix('=') else {
            return Err(match options.last() {
                Some((name, _)) => format!(
                    "a word without = follows the value of {name}; put a value with spaces in single quotes, as in {name}='a b'"
                ),
                None => "its first word is not an option with =".into(),
            });
        };
        let (name, after) = (names.next(name)?, after.trim_start_matches(is_space));
        let (is_quoted, mut is_escaped) = (after.starts_with('\''), false);
        let end = after.char_indices().skip(is_quoted.into()).find(|&(_, character)| {
            let ends = !is_escaped && if is_quoted { character == '\'' } else { is_space(character) };
            is_escaped = !is_escaped && character == '\\';
            ends
        });
        let end = match end {
            None if is_quoted => {
                return Err(format!("the single quote in the value of {name} is not closed"));
            }
            end => end.map_or(after.len(), |(at, _)| at + usize::from(is_quoted)),
        };
        let value = &after[..end];
        // Otherwise the rest of such a string, with its password, would be shown as the name of a host.
        if !is_quoted
            && value.contains(';')
            && value.contains('=')
            && name != "options"
            && !SECRET_OPTIONS.contains(&&*name)
        {
            return Err("it has semicolons between its options, where libpq needs spaces".into());
        }
        options.push((name, value));
        rest = after[end..].trim_start_matches(is_space);
    }
    Ok(options.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" "))
}

/// The form `postgresql://app@db1/shop`, also with the schemes of JDBC and SQLAlchemy.
fn uri(scheme: &str, rest: &str) -> Result<String, String> {
    let scheme = scheme.to_ascii_lowercase();
    let scheme = scheme.trim_start_matches("jdbc:").split('+').next().unwrap_or_default();
    if !SCHEMES.contains(&scheme) {
        return Err("a URI has to start with postgresql://".into());
    }
    let is_escape =
        |after: &str| after.as_bytes().get(..2).is_some_and(|it| it.iter().all(u8::is_ascii_hexdigit));
    let escapes: Vec<bool> = rest.split('%').skip(1).map(is_escape).collect();
    let rest = match (escapes.contains(&false), escapes.contains(&true)) {
        (true, true) => {
            return Err("it has both a bare % and %XX codes; write a % that is meant as itself as %25".into());
        }
        (true, false) => rest.replace('%', "%25"),
        _ => rest.into(),
    };
    let rest = rest.replace(' ', "%20");
    let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
    // In `app:a@b@db1`, the first @ is in the password. In `app@db1?user=a@b`, the second is in a parameter.
    let has_parameter = |at: usize| {
        let name = authority[..at].split_once('?').and_then(|(_, it)| it.split_once('='));
        name.is_some_and(|(name, _)| Names::default().next(name).is_ok())
    };
    let login_end =
        authority.match_indices('@').map(|(at, _)| at).take_while(|&at| !has_parameter(at)).last();
    if login_end.is_none() && authority.contains('@') {
        return Err(
            "it has an @ after a ?; write a ? in a password as %3F, and an @ in a parameter as %40".into()
        );
    }
    let (login, hosts) = authority.split_at(login_end.unwrap_or(0));
    let rest = format!("{hosts}{path}");
    let (place, query) = rest.split_once('?').unwrap_or((&rest, ""));
    let has_odd_port = |host: &str| {
        host.rsplit_once(':').is_some_and(|(_, port)| !port.ends_with(']') && port.parse::<u16>().is_err())
    };
    let after_at = place.split_once('/').and_then(|(_, database)| database.split_once('@'));
    if after_at.is_some_and(|(_, after)| after.contains('/') || hosts.split(',').any(has_odd_port)) {
        return Err(
            "it has an @ after a /; write a / in a password as %2F, and an @ in a database's name as %40"
                .into(),
        );
    }
    let (mut names, mut parameters) = (Names::default(), Vec::new());
    for parameter in query.split('&').filter(|parameter| !parameter.is_empty()) {
        parameters.push(match parameter.split_once('=') {
            Some(("ssl", "true")) => parameter.into(),
            Some((name, value)) => format!("{}={}", names.next(name)?, value.replace('=', "%3D")),
            None => return Err("a parameter after the ? has no =; write an & in a value as %26".into()),
        });
    }
    let mark = if parameters.is_empty() { "" } else { "?" };
    Ok(format!("postgresql://{}{place}{mark}{}", login.replace('@', "%40"), parameters.join("&")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn other_spellings_give_the_options_of_the_clean_string() {
        let clean = |password: &str| format!("host=db1 port=7 dbname=shop user=app password='{password}'");
        for (text, password) in [
            ("host=db1 port=7 dbname=shop user=app password=x\r\n", "x"),
            ("\"Host=db1 Port = 7 database=shop username=app password='a \\' b'\"", "a \\' b"),
            ("host=db1 port=7 dbname=shop user=app password=a;b\\ ", "a;b "),
            ("'postgres://app:x@db1:7/shop'\r", "x"),
            ("postgresql://app:100%@db1:7/shop", "100%"),
            ("postgresql://app:a b@db1:7/shop", "a b"),
            ("postgresql://app:a@b?c=d@db1:7/shop", "a@b?c=d"),
            ("postgresql://app:a%40b@db1:7/shop", "a@b"),
            ("postgresql+psycopg://app:x@db1:7/shop", "x"),
            ("jdbc:postgresql://db1:7/shop?user=app&password=a@b=", "a@b="),
        ] {
            assert_eq!(parse(&tidy_conninfo(text).unwrap()), parse(&clean(password)), "{text}");
        }
        assert_eq!(tidy_conninfo("shop\r"), Ok("shop".into()));
    }

    #[test]
    fn the_rest_is_refused_with_its_cause_and_no_secret() {
        for (text, cause) in [
            ("host=db1 password=hunter hunter", "password='a b'"),
            ("host=db1 password=hunter hunter=2", "after the password"),
            ("host=db1 password='hunter", "not closed"),
            ("hots=db1 password=hunter", "no option \"hots\""),
            ("Host=db1;Password=hunter", "semicolons"),
            ("SslMode=Require;Password=hunter", "semicolons"),
            ("jdbc:postgresql://db1?password=a@hunter", "%40"),
            ("mysql://app:hunter@db1/shop", "postgresql://"),
            ("postgresql://app:hunter%41%@db1/shop", "%25"),
            ("postgresql://app:hunter/2@db1/shop", "%2F"),
            ("postgresql://db1/shop?password=a&hunter", "%26"),
            ("jdbc:postgresql://db1/shop?currentSchema=a&password=hunter", "currentschema"),
            ("postgresql://app:hunter@[::1/shop", "IPv6"),
        ] {
            let found = tidy_conninfo(text).unwrap_err();
            assert!(found.contains(cause) && !found.contains("hunter"), "{text}: {found}");
        }
    }
}
