//! The decisions of a cutover: what the fence lets through, how sequences are set, and what the reverse subscription
//! gets.

mod reverse;
mod sequence;

pub use reverse::patterns;
pub use sequence::{Sequence, SequenceState, continued, counterparts, ends_sooner};

/// The state of a fence. The numbers are the values of the sequence that the fence's trigger function reads.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Deserialize)]
#[serde(from = "i64")]
pub enum Gate {
    /// All writes are allowed.
    Open = 1,
    /// All writes are refused, and the target has not taken over.
    Closed = 2,
    /// All writes are refused, and only the target knows whether it has taken over.
    Sealed = 3,
    /// The target has taken over, and only the reverse subscription may write.
    Reversed = 4,
}

impl From<i64> for Gate {
    /// An unknown number counts as `Sealed`, because the trigger function refuses writes at any number it does not
    /// know.
    fn from(number: i64) -> Self {
        [Self::Open, Self::Closed, Self::Reversed]
            .into_iter()
            .find(|&gate| gate as i64 == number)
            .unwrap_or(Self::Sealed)
    }
}

/// The token of the reverse subscription of the subscription with this token.
///
/// It is computed and not random, so that all that a killed cutover has created can be found again from either side.
pub fn successor(token: &str) -> String {
    shifted(token, 1)
}

/// The inverse of [`successor`].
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
