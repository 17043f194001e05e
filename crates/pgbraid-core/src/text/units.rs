//! Sizes and durations, written as in `postgresql.conf`.

use std::time::Duration;

const SIZE_UNITS: [(&str, f64); 5] =
    [("B", 1.0), ("kB", 1024.0), ("MB", 1_048_576.0), ("GB", 1_073_741_824.0), ("TB", 1_099_511_627_776.0)];
const TIME_UNITS: [(&str, f64); 7] =
    [("", 1.0), ("us", 1e-6), ("ms", 1e-3), ("s", 1.0), ("min", 60.0), ("h", 3600.0), ("d", 86400.0)];
const MAX_SECONDS: f64 = 3650.0 * 86400.0;

fn quantity(text: &str, units: &[(&str, f64)]) -> Option<f64> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let (_, factor) = units.iter().find(|(name, _)| name.eq_ignore_ascii_case(unit.trim()))?;
    Some(number.parse::<f64>().ok()? * factor)
}

/// Reads a size such as `64MB`, in bytes.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let size = quantity(text, &SIZE_UNITS).filter(|&bytes| bytes < 2f64.powi(62));
    size.map(|bytes| bytes as u64)
        .ok_or_else(|| "a size is a number with B, kB, MB, GB or TB, such as 64MB".into())
}

/// Reads a duration such as `30s`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let seconds = quantity(text, &TIME_UNITS).filter(|&seconds| seconds <= MAX_SECONDS);
    seconds
        .map(Duration::from_secs_f64)
        .ok_or_else(|| "a duration is a number with ms, s, min, h or d, such as 30s, up to 3650d".into())
}

pub fn format_size(bytes: u64) -> String {
    match SIZE_UNITS[1..].iter().rfind(|(_, factor)| bytes as f64 >= *factor) {
        Some((unit, factor)) => format!("{:.1} {unit}", bytes as f64 / factor),
        None => format!("{bytes} B"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_postgres_units() {
        assert_eq!(parse_size("64MB"), Ok(64 << 20));
        assert_eq!(parse_size("1.5 GB"), Ok(3 << 29));
        assert_eq!(parse_duration("30"), Ok(Duration::from_secs(30)));
        assert_eq!(parse_duration("2min"), Ok(Duration::from_secs(120)));
        assert_eq!(format_size(1536), "1.5 kB");
    }

    #[test]
    fn refuses_what_is_not_a_quantity() {
        for bad in ["", "MB", "64", "-1MB", "1e3MB", "99999999999TB", "1..2MB"] {
            assert!(parse_size(bad).is_err(), "{bad}");
        }
        for bad in ["", "s", "-1", "3 weeks", "99999999999999999999d"] {
            assert!(parse_duration(bad).is_err(), "{bad}");
        }
    }
}
