//! Sizes and durations, written as in `postgresql.conf` or in the other common ways.

use std::time::Duration;

/// Each unit's spellings, starting with PostgreSQL's. As there, a kilobyte is 1024 bytes.
const SIZE_UNITS: [(&[&str], f64); 5] = [
    (&["B", "byte", "bytes"], 1.0),
    (&["kB", "k", "Ki", "KiB"], 1024.0),
    (&["MB", "M", "Mi", "MiB"], 1_048_576.0),
    (&["GB", "G", "Gi", "GiB"], 1_073_741_824.0),
    (&["TB", "T", "Ti", "TiB"], 1_099_511_627_776.0),
];
const TIME_UNITS: [(&[&str], f64); 6] = [
    (&["us"], 1e-6),
    (&["ms", "msec", "millisecond", "milliseconds"], 1e-3),
    (&["s", "sec", "secs", "second", "seconds"], 1.0),
    (&["min", "m", "mins", "minute", "minutes"], 60.0),
    (&["h", "hr", "hrs", "hour", "hours"], 3600.0),
    (&["d", "day", "days"], 86400.0),
];
const MAX_SECONDS: f64 = 3650.0 * 86400.0;
const COMMA: &str =
    "a comma in a number can mean two things; write 1.5 for one and a half, and 1500 without a separator";

/// Reads a number and its unit. Returns their product, and the rest of the text.
fn quantity<'a>(text: &'a str, units: &[(&[&str], f64)]) -> Option<(f64, &'a str)> {
    let split = |text: &'a str, belongs: fn(char) -> bool| {
        let text = text.trim();
        text.split_at(text.find(|character| !belongs(character)).unwrap_or(text.len()))
    };
    let (number, rest) = split(text, |character| character.is_ascii_digit() || character == '.');
    let (unit, rest) = split(rest, char::is_alphabetic);
    let (_, factor) =
        units.iter().find(|(names, _)| names.iter().any(|name| name.eq_ignore_ascii_case(unit)))?;
    Some((number.parse::<f64>().ok()? * factor, rest))
}

fn refusal(text: &str, form: &str) -> String {
    if text.contains(',') { COMMA.into() } else { form.into() }
}

/// Reads a size such as `64MB` or `1GiB`, in bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    match quantity(text, &SIZE_UNITS) {
        Some((bytes, "")) if bytes < 2f64.powi(62) => Ok(bytes as u64),
        _ => Err(refusal(text, "a size is a number with B, kB, MB, GB or TB, such as 64MB, below 4194304TB")),
    }
}

/// Reads a duration such as `30s` or `1h 30min`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let with_unit = format!("{text}s");
    let mut rest = if text.trim().parse::<f64>().is_ok() { &with_unit } else { text };
    let mut seconds = 0.0;
    while let Some((part, after)) = quantity(rest, &TIME_UNITS) {
        (seconds, rest) = (seconds + part, after);
        if rest.is_empty() && seconds <= MAX_SECONDS {
            return Ok(Duration::from_secs_f64(seconds));
        }
    }
    Err(refusal(text, "a duration is a number with ms, s, min, h or d, such as 30s, up to 3650d"))
}

pub fn format_size(bytes: u64) -> String {
    match SIZE_UNITS[1..].iter().rfind(|(_, factor)| bytes as f64 >= *factor) {
        Some((names, factor)) => format!("{:.1} {}", bytes as f64 / factor, names[0]),
        None => format!("{bytes} B"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_units_as_people_write_them() {
        for text in ["1GB", "1G", "1GiB", " 1 gi\r", "1024m", "1073741824 bytes", "1\u{a0}GB"] {
            assert_eq!(parse_size(text), Ok(1 << 30), "{text}");
        }
        assert_eq!(parse_size("1.5 GB"), Ok(3 << 29));
        for text in ["300", "300 ", "5m", "5min", "5 Minutes", "4m60s", "4 min 60 sec"] {
            assert_eq!(parse_duration(text), Ok(Duration::from_secs(300)), "{text}");
        }
        assert_eq!(format_size(1536), "1.5 kB");
    }

    #[test]
    fn refuses_what_is_not_a_quantity() {
        for bad in ["", "MB", "64", "-1MB", "1e3MB", "99999999999TB", "1..2MB", "1GB 2"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
        for bad in ["", "s", "-1", "3 weeks", "99999999999999999999d", "1h30", "inf", "1e3"] {
            assert!(parse_duration(bad).is_err(), "{bad}");
        }
        assert_eq!(parse_size("1,5GB"), Err(COMMA.into()));
    }
}
