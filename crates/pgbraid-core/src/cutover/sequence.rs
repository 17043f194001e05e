//! Matches the source's sequences with the target's, and decides which values the target's continue from.
//!
//! Names are not enough to match them. A renamed table keeps its sequence's old name, while a schema that was created
//! from scratch has the new name. So sequences are matched first by the columns that they fill.

use hashbrown::HashMap;
use serde::Deserialize;

use crate::Problem;
use crate::text::TableName;

#[derive(Debug, Clone, PartialEq, Eq, Deserialize)]
pub struct Sequence {
    pub name: TableName,
    pub increment: i64,
    pub min: i64,
    pub max: i64,
    pub cycles: bool,
    /// The columns that own it or have it in their default.
    pub columns: Vec<(TableName, String)>,
}

/// The state of a sequence. It already counts the values that sessions have cached.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
pub struct SequenceState {
    pub last_value: i64,
    pub is_called: bool,
}

impl Sequence {
    fn start(&self) -> i64 {
        if self.increment > 0 { self.min } else { self.max }
    }

    /// The state that no other is behind.
    pub fn unused(&self) -> SequenceState {
        SequenceState { last_value: self.start(), is_called: false }
    }

    /// A sort key that grows as the sequence gives out values.
    fn reach(&self, state: SequenceState) -> (i128, bool) {
        (i128::from(state.last_value) * i128::from(self.increment.signum()), state.is_called)
    }

    fn definition(&self) -> String {
        let Self { increment, min, max, .. } = self;
        format!("AS bigint INCREMENT {increment} MINVALUE {min} MAXVALUE {max} START {}", self.start())
    }

    pub fn creation(&self) -> String {
        let cycle = if self.cycles { " CYCLE" } else { "" };
        format!("CREATE SEQUENCE {} {}{cycle};", self.name, self.definition())
    }
}

/// For each of the source's sequences, the indexes of the target's sequences that must continue from it.
pub fn counterparts(source: &[&Sequence], target: &[&Sequence]) -> Vec<Vec<usize>> {
    let by_name: HashMap<&TableName, usize> = target.iter().map(|it| &it.name).zip(0..).collect();
    let mut by_column: HashMap<&(TableName, String), Vec<usize>> = HashMap::new();
    for (place, sequence) in target.iter().enumerate() {
        sequence.columns.iter().for_each(|column| by_column.entry(column).or_default().push(place));
    }
    let each = |ours: &&Sequence| {
        let same_name = by_name.get(&ours.name).copied();
        if let Some(identical) = same_name.filter(|&place| target[place].columns == ours.columns) {
            return vec![identical];
        }
        let mut counterparts: Vec<usize> =
            ours.columns.iter().filter_map(|column| by_column.get(column)).flatten().copied().collect();
        counterparts
            .extend(same_name.filter(|&place| counterparts.is_empty() || target[place].columns.is_empty()));
        counterparts.sort_unstable();
        counterparts.dedup();
        counterparts
    };
    source.iter().map(each).collect()
}

/// The state that the target's sequence is set to, if the source's is at `from` and the target's at `now`.
///
/// If the target's sequence is ahead, it is left unchanged, because its values may have been used there.
pub fn continued(
    ours: &Sequence,
    from: SequenceState,
    theirs: &Sequence,
    now: SequenceState,
) -> Result<SequenceState, Problem> {
    let name = &theirs.name;
    if ours.increment.signum() != theirs.increment.signum() {
        return Err(Problem::new(format!("sequence {name} counts in the opposite direction on the target"))
            .detail("The sequence would return values that the source has already used.")
            .hint("Run this on the target:")
            .run(format!("ALTER SEQUENCE {name} {} RESTART;", ours.definition())));
    }
    // If both are CYCLE sequences, neither counts as ahead.
    if !(ours.cycles && theirs.cycles) && theirs.reach(now) >= theirs.reach(from) {
        return Ok(now);
    }
    if (theirs.min..=theirs.max).contains(&from.last_value) {
        return Ok(from);
    }
    let message =
        format!("sequence {name} on the target cannot take the source's value, {}", from.last_value);
    Err(widen(Problem::new(message), ours, theirs))
}

/// The warning for a sequence that will run out sooner on the target.
pub fn ends_sooner(ours: &Sequence, theirs: &Sequence) -> Option<Problem> {
    let (is_sooner, end) = match ours.increment > 0 {
        true => (theirs.max < ours.max, theirs.max),
        false => (theirs.min > ours.min, theirs.min),
    };
    is_sooner.then(|| {
        let message = format!("sequence {} ends sooner on the target, at {end}", theirs.name);
        widen(Problem::new(message), ours, theirs)
    })
}

fn widen(problem: Problem, ours: &Sequence, theirs: &Sequence) -> Problem {
    let (min, max) = (ours.min.min(theirs.min), ours.max.max(theirs.max));
    problem
        .hint("Run this on the target:")
        .run(format!("ALTER SEQUENCE {} AS bigint MINVALUE {min} MAXVALUE {max};", theirs.name))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sequence(name: &str, increment: i64, tables: &[&str]) -> Sequence {
        let columns = tables.iter().map(|&table| (TableName::new("public", table), "id".into())).collect();
        let name = TableName::new("public", name);
        Sequence { name, increment, min: -100, max: 100, cycles: false, columns }
    }

    fn at(last_value: i64, is_called: bool) -> SequenceState {
        SequenceState { last_value, is_called }
    }

    #[test]
    fn columns_decide_before_names() {
        let source = [sequence("a", 1, &["x"]), sequence("b", 1, &["y"]), sequence("free", 1, &[])];
        let target = [sequence("a", 1, &["y"]), sequence("x_id", 1, &["x"]), sequence("b", 1, &[])];
        assert_eq!(counterparts(&source.each_ref(), &target.each_ref()), [vec![1], vec![0, 2], vec![]]);
    }

    #[test]
    fn two_sequences_in_one_default_keep_to_their_twins() {
        let both = [sequence("up", 1, &["x"]), sequence("down", -1, &["x"])];
        assert_eq!(counterparts(&both.each_ref(), &both.each_ref()), [[0], [1]]);
    }

    #[test]
    fn a_sequence_only_moves_on() {
        let (up, down) = (sequence("s", 5, &[]), sequence("s", -1, &[]));
        for (sequence, from, now, expected) in [
            (&up, at(10, true), at(1, false), at(10, true)),
            (&up, at(10, true), at(10, false), at(10, true)),
            (&up, at(10, false), at(10, true), at(10, true)),
            (&up, at(10, true), at(12, true), at(12, true)),
            (&up, at(50, false), at(1, false), at(50, false)),
            (&down, at(-10, true), at(-1, false), at(-10, true)),
            (&down, at(-10, true), at(-12, true), at(-12, true)),
        ] {
            assert_eq!(continued(sequence, from, sequence, now), Ok(expected));
        }
        let circle = Sequence { cycles: true, ..up };
        assert_eq!(continued(&circle, at(2, true), &circle, at(90, true)), Ok(at(2, true)));
    }

    #[test]
    fn a_value_that_does_not_fit_or_would_come_again_is_refused() {
        let (narrow, down) = (sequence("s", 1, &[]), sequence("s", -1, &[]));
        let wide = Sequence { min: i64::MIN, max: i64::MAX, ..narrow.clone() };
        assert!(continued(&wide, at(101, true), &narrow, at(1, true)).is_err());
        assert_eq!(continued(&wide, at(i64::MIN, true), &narrow, at(1, true)), Ok(at(1, true)));
        assert!(continued(&narrow, at(5, true), &down, at(50, true)).is_err());
        assert!(ends_sooner(&wide, &narrow).is_some() && ends_sooner(&narrow, &wide).is_none());
    }
}
