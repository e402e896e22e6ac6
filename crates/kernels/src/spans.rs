//! Which keys each query attends to.

use std::ops::Range;
use std::sync::Arc;

/// One sequence's share of a batch. Each query sees all of `prefix`, then `keys` up to its own.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Span {
    /// Rows of the batch.
    pub queries: Range<usize>,
    /// Key rows that come before the sequence's own, and that other sequences may share.
    pub prefix: Range<usize>,
    /// The sequence's own key rows. The last of them belongs to the last query.
    pub keys: Range<usize>,
}

impl Span {
    /// A sequence whose keys are its own rows of the batch.
    pub fn new(rows: Range<usize>) -> Self {
        Self::cached(rows.clone(), rows)
    }

    /// The newest tokens of a sequence whose keys, theirs included, are rows of a cache.
    pub fn cached(queries: Range<usize>, keys: Range<usize>) -> Self {
        assert!(!queries.is_empty() && queries.len() <= keys.len(), "{queries:?} over keys {keys:?}");
        Self { queries, prefix: 0..0, keys }
    }

    /// Makes the sequence continue `prefix`.
    pub fn after(self, prefix: Range<usize>) -> Self {
        assert!(prefix.is_empty() || prefix.end <= self.keys.start, "a prefix lies before its sequence");
        Self { prefix, ..self }
    }

    /// The keys that come before the first query's own, which is also that query's position.
    pub fn history(&self) -> usize {
        self.prefix.len() + self.keys.len() - self.queries.len()
    }

    /// The key rows, in the order of their positions.
    pub(crate) fn key_rows(&self) -> impl Iterator<Item = usize> + use<> {
        self.prefix.clone().chain(self.keys.clone())
    }

    /// The position in its sequence of the query in row `token`.
    pub(crate) fn position(&self, token: usize) -> usize {
        self.history() + token - self.queries.start
    }
}

/// The sequences of a batch, which cover its rows in order with no padding. Clones are cheap.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Spans(Arc<[Span]>);

impl Spans {
    /// Each span's queries must start where the previous span's end.
    pub fn new(spans: Vec<Span>) -> Self {
        spans.iter().fold(0, |row, span| {
            assert_eq!(span.queries.start, row, "spans must cover the batch in order");
            span.queries.end
        });
        Self(spans.into())
    }

    /// Independent sequences of these lengths, one after another.
    pub fn from_lengths(lengths: impl IntoIterator<Item = usize>) -> Self {
        let spans = lengths.into_iter().scan(0, |row, length| {
            *row += length;
            Some(Span::new(*row - length..*row))
        });
        Self(spans.collect())
    }

    /// The spans, in order.
    pub fn as_slice(&self) -> &[Span] {
        &self.0
    }

    /// The rows of the batch.
    pub fn tokens(&self) -> usize {
        self.0.last().map_or(0, |span| span.queries.end)
    }

    /// Whether each span has just one query, as when tokens are generated.
    pub fn is_decoding(&self) -> bool {
        self.tokens() == self.0.len()
    }

    /// Each row's position in its sequence.
    pub fn positions(&self) -> Vec<u32> {
        let positions = |span: &Span| span.history() as u32..(span.history() + span.queries.len()) as u32;
        self.0.iter().flat_map(positions).collect()
    }

    /// The keys that the spans' last queries see, added up.
    #[cfg(feature = "cube")]
    pub(crate) fn keys_seen(&self) -> usize {
        self.0.iter().map(|span| span.prefix.len() + span.keys.len()).sum()
    }

    /// The key row that each row of the batch brings.
    pub fn new_key_rows(&self) -> Vec<u32> {
        let rows = |span: &Span| (span.keys.end - span.queries.len()) as u32..span.keys.end as u32;
        self.0.iter().flat_map(rows).collect()
    }

    /// The row that each row follows in its sequence, for spans without a cache.
    pub fn previous_rows(&self) -> Vec<Option<usize>> {
        let rows = |span: &Span| {
            std::iter::once(span.prefix.clone().last())
                .chain((span.queries.start..span.queries.end - 1).map(Some))
        };
        self.0.iter().flat_map(rows).collect()
    }

    /// Cuts the spans wherever no later span's prefix reaches back across the cut.
    pub(crate) fn families(&self) -> Vec<&[Span]> {
        let (mut families, mut end, mut reach) = (Vec::new(), self.0.len(), usize::MAX);
        for (index, span) in self.0.iter().enumerate().rev() {
            assert_eq!(span.keys, span.queries, "these spans lie in a cache");
            if !span.prefix.is_empty() {
                reach = reach.min(span.prefix.start);
            }
            if reach >= span.queries.start {
                families.push(&self.0[index..end]);
                end = index;
            }
        }
        families.reverse();
        families
    }
}

/// Cuts rows into runs of at most `longest` that each follow the end of an earlier run, or nothing.
/// Returns each with that run's index.
pub(crate) fn runs(previous: &[Option<usize>], longest: usize) -> Vec<(Range<usize>, Option<usize>)> {
    let mut followers = vec![0; previous.len()];
    previous.iter().flatten().for_each(|row| followers[*row] += 1);
    let mut runs = Vec::<(Range<usize>, Option<usize>)>::new();
    for (row, previous) in previous.iter().enumerate() {
        let goes_on = previous.is_some_and(|before| before + 1 == row && followers[before] == 1);
        match runs.last_mut() {
            Some((run, _)) if goes_on && run.len() < longest => run.end += 1,
            _ => {
                let parent = previous.map(|before| runs.partition_point(|(run, _)| run.end <= before));
                runs.push((row..row + 1, parent));
            }
        }
    }
    runs
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn positions_restart_or_continue_a_prefix() {
        let spans = Spans::new(vec![Span::new(0..3), Span::new(3..5).after(0..3), Span::new(5..7)]);
        assert_eq!(spans.positions(), [0, 1, 2, 3, 4, 0, 1]);
    }

    #[test]
    fn cached_tokens_are_the_last_of_their_keys() {
        let spans = Spans::new(vec![Span::cached(0..2, 10..15).after(0..4), Span::cached(2..3, 20..21)]);
        assert_eq!(spans.positions(), [7, 8, 0]);
        assert_eq!(spans.new_key_rows(), [13, 14, 20]);
    }
}
