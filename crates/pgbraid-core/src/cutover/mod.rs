//! The decisions of a cutover: what its fence lets through, where sequences go, and the way back.

mod reverse;
mod sequence;

pub use reverse::patterns;
pub use sequence::{Position, Sequence, carry, ends_sooner, heirs};

/// What a fence does with a write. The numbers are those that its function reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(from = "i64")]
pub enum Gate {
    /// It lets all through.
    Open = 1,
    /// It refuses all, and the target has not taken over.
    Closed = 2,
    /// It refuses all, and only the target knows whether it has taken over.
    Sealed = 3,
    /// The target has taken over, and only the way back may write.
    Reversed = 4,
}

impl From<i64> for Gate {
    /// The function refuses writes at any number that it does not know.
    fn from(number: i64) -> Self {
        [Self::Open, Self::Closed, Self::Reversed]
            .into_iter()
            .find(|&gate| gate as i64 == number)
            .unwrap_or(Self::Sealed)
    }
}

/// The token of the subscription that reverses the one with this token.
///
/// Since it can be worked out, all that a killed cutover has made is found again from either side.
pub fn successor(token: &str) -> String {
    shifted(token, 1)
}

/// The token of the subscription that the one with this token reverses, if it does.
pub fn predecessor(token: &str) -> String {
    shifted(token, -1)
}

fn shifted(token: &str, by: i64) -> String {
    format!("{:016x}", u64::from_str_radix(token, 16).unwrap_or_default().wrapping_add_signed(by))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_token_leads_to_the_next_and_back() {
        for token in ["0000000000000000", "00000000000000ff", "ffffffffffffffff"] {
            assert_ne!(successor(token), token);
            assert_eq!(predecessor(&successor(token)), token);
        }
    }

    #[test]
    fn an_unknown_gate_is_never_taken_for_one_that_may_be_opened() {
        let gates = [1, 2, 3, 4, 99].map(Gate::from);
        assert_eq!(gates, [Gate::Open, Gate::Closed, Gate::Sealed, Gate::Reversed, Gate::Sealed]);
    }
}
