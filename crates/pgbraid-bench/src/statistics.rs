//! Medians, and ratios between contenders.

#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Spread {
    pub least: f64,
    pub median: f64,
    pub most: f64,
}

pub fn spread(values: &[f64]) -> Option<Spread> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    let (&least, &most) = sorted.first().zip(sorted.last())?;
    let median = f64::midpoint(sorted[(sorted.len() - 1) / 2], sorted[sorted.len() / 2]);
    Some(Spread { least, median, most })
}

/// The smallest value that `percent` of the values do not exceed.
pub fn percentile(values: &[f64], percent: usize) -> Option<f64> {
    let mut sorted = values.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted.get((sorted.len() * percent).div_ceil(100).saturating_sub(1)).copied()
}

/// Divides each round's value by the other contender's in the same round.
///
/// Those two laps ran one after the other, so a drift in the machine's speed affects both. If a contender has fewer
/// laps, they are reused. Rounds with a divisor of zero are left out.
pub fn ratios(above: &[f64], below: &[f64]) -> Option<Spread> {
    let pairs = above.iter().cycle().zip(below.iter().cycle()).take(above.len().max(below.len()));
    spread(&pairs.map(|(above, below)| above / below).filter(|ratio| ratio.is_finite()).collect::<Vec<_>>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_median_is_the_middle_or_between_the_two_middles() {
        assert_eq!(spread(&[9.0, 1.0, 2.0]), Some(Spread { least: 1.0, median: 2.0, most: 9.0 }));
        assert_eq!(spread(&[9.0, 1.0, 2.0, 4.0]).unwrap().median, 3.0);
        assert_eq!(spread(&[]), None);
    }

    #[test]
    fn a_percentile_is_one_of_the_values() {
        let values: Vec<_> = (1..=200).rev().map(f64::from).collect();
        assert_eq!([50, 99].map(|percent| percentile(&values, percent)), [Some(100.0), Some(198.0)]);
        assert_eq!([percentile(&[7.0], 99), percentile(&[], 99)], [Some(7.0), None]);
    }

    #[test]
    fn ratios_are_taken_within_a_round() {
        let spread = ratios(&[2.0, 40.0, 9.0], &[1.0, 10.0, 3.0]);
        assert_eq!(spread, Some(Spread { least: 2.0, median: 3.0, most: 4.0 }));
    }

    #[test]
    fn a_single_lap_stands_against_each_of_the_others() {
        assert_eq!(ratios(&[12.0], &[1.0, 2.0, 4.0]), Some(Spread { least: 3.0, median: 6.0, most: 12.0 }));
    }

    #[test]
    fn there_is_no_ratio_to_nothing() {
        assert_eq!([ratios(&[1.0], &[]), ratios(&[], &[1.0]), ratios(&[1.0], &[0.0])], [None; 3]);
    }
}
