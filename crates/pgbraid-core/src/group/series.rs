//! Decides whether the sequences of two nodes can give the same value.
//!
//! Two inserts that got the same key are meant as different rows, but the later one would replace the earlier.

use serde::Deserialize;

/// The values that a sequence has not given out yet.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
pub struct Series {
    pub next: i128,
    pub step: i128,
    /// MAXVALUE, or MINVALUE if the step is negative.
    pub end: i128,
}

impl Series {
    /// Whether the ranges overlap, and the steps can land on a common value. For equal steps the answer is exact.
    pub fn may_meet(self, other: Self) -> bool {
        let span = |series: Self| (series.next.min(series.end), series.next.max(series.end));
        let (ours, theirs) = (span(self), span(other));
        let (mut divisor, mut rest) = (self.step.abs(), other.step.abs());
        while rest != 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        ours.0.max(theirs.0) <= ours.1.min(theirs.1) && (self.next - other.next) % divisor == 0
    }
}

/// A step and a next value for the node at `place`, with which no other node gives out the same values. The value is
/// beyond all that any node has given out, and the step leaves room for more nodes.
pub fn interleaved(all: &[Series], place: usize) -> (i128, i128) {
    let sign = all.first().map_or(1, |first| first.step.signum());
    let stride = all.len().next_multiple_of(10) as i128;
    let furthest = all.iter().map(|series| sign * series.next).max().unwrap_or_default();
    (sign * stride, sign * ((furthest.div_euclid(stride) + 1) * stride + place as i128))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn values(series: Series) -> Vec<i128> {
        let all = (0..).map(|count| series.next + count * series.step);
        all.take_while(|value| (series.end - value) * series.step.signum() >= 0).collect()
    }

    fn series() -> impl Strategy<Value = Series> {
        (-40..40i128, 1..7i128, 0..60i128, prop::sample::select(vec![1, -1])).prop_map(
            |(next, step, length, sign)| Series { next, step: sign * step, end: next + sign * length },
        )
    }

    proptest! {
        #[test]
        fn no_common_value_is_missed(left in series(), right in series()) {
            prop_assert!(left.may_meet(right) || !values(left).iter().any(|value| values(right).contains(value)));
        }

        #[test]
        fn the_remedy_separates_them(left in series(), right in series()) {
            let fixed = [0, 1].map(|place| interleaved(&[left, right], place));
            let [first, second] = fixed.map(|(step, next)| Series { next, step, end: 1000 * step });
            prop_assert!(!first.may_meet(second));
            prop_assert!([left, right].iter().all(|old| (first.next - old.next) * first.step > 0));
        }
    }
}
