//! How decoding attention shares out the keys, so that a few long sequences fill a card and a prompt is read once for
//! the sequences that continue it.

use std::ops::Range;

use crate::Spans;

/// The most pieces that one query's keys are cut into.
pub(super) const SLOTS: usize = 16;

/// A piece is whole tiles of this many keys.
const TILE: usize = 64;

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct Pieces {
    /// The most sequences that share one.
    pub sharing: usize,
    /// About how many fill the card.
    pub wanted: usize,
    pub window: Option<usize>,
}

impl Pieces {
    /// The list's length in pieces. It does not depend on the sequences' lengths, so that a launch can be replayed.
    pub fn capacity(self, sequences: usize) -> usize {
        2 * sequences + self.wanted
    }

    /// The key rows that all pieces read together.
    pub fn keys_read(self, spans: &Spans) -> usize {
        self.list(spans)[spans.tokens()..].chunks(5).map(|piece| piece[3] - piece[2]).sum()
    }

    /// Each query's count of pieces, and then for each piece its first query, its queries, its first key row, its
    /// end and its slot.
    pub fn list(self, spans: &Spans) -> Vec<usize> {
        // Runs of queries with the keys that they all see. A query's prefix comes before its own keys.
        let (mut shared, mut own) = (Vec::<(Range<usize>, Range<usize>)>::new(), Vec::new());
        for (query, span) in spans.as_slice().iter().enumerate() {
            let forgotten = self.window.map_or(0, |window| (span.history() + 1).saturating_sub(window));
            let prefix = span.prefix.start + forgotten.min(span.prefix.len())..span.prefix.end;
            match shared.last_mut() {
                Some((queries, keys)) if *keys == prefix && queries.len() < self.sharing => queries.end += 1,
                _ => shared.push((query..query + 1, prefix)),
            }
            own.push((
                query..query + 1,
                span.keys.start + forgotten.saturating_sub(span.prefix.len())..span.keys.end,
            ));
        }
        let runs = [shared, own].concat();
        let total: usize = runs.iter().map(|(_, keys)| keys.len()).sum();
        let longest = spans.as_slice().iter().map(|span| span.history() + 1).max().unwrap_or(0);
        let longest = longest.min(self.window.unwrap_or(usize::MAX));
        // Each of a query's two runs may end in a short piece.
        let length = total.div_ceil(self.wanted).max(longest.div_ceil(SLOTS - 2)).next_multiple_of(TILE);

        let (mut used, mut pieces) = (vec![0; spans.tokens()], Vec::new());
        for (queries, keys) in runs {
            for first in keys.clone().step_by(length) {
                pieces.push([
                    queries.start,
                    queries.len(),
                    first,
                    keys.end.min(first + length),
                    used[queries.start],
                ]);
                used[queries.clone()].iter_mut().for_each(|count| *count += 1);
            }
        }
        assert!(pieces.len() <= self.capacity(used.len()) && used.iter().all(|count| *count <= SLOTS));
        pieces.resize(self.capacity(used.len()), [0; 5]);
        [used, pieces.concat()].concat()
    }
}

#[cfg(test)]
mod tests {
    use rand::rngs::StdRng;
    use rand::{RngExt, SeedableRng};

    use super::*;
    use crate::Span;

    #[test]
    fn each_query_gets_every_key_that_it_sees_once_and_in_a_slot_of_its_own() {
        let mut generator = StdRng::seed_from_u64(0);
        for _ in 0..300 {
            let (mut spans, mut row) = (Vec::new(), 0);
            let mut take = |count: usize| {
                row += count;
                row - count..row
            };
            for _ in 0..generator.random_range(1..5) {
                let prefix = take(generator.random_range(0..3usize) * generator.random_range(0..2000usize));
                for _ in 0..generator.random_range(1..12) {
                    let keys = take(generator.random_range(1..900));
                    spans.push(Span::cached(spans.len()..spans.len() + 1, keys).after(prefix.clone()));
                }
            }
            let window = generator.random_bool(0.4).then(|| generator.random_range(1..1500));
            let pieces = Pieces {
                sharing: generator.random_range(1..9),
                wanted: generator.random_range(1..200),
                window,
            };
            let list = pieces.list(&Spans::new(spans.clone()));
            let (used, listed) = list.split_at(spans.len());
            assert!(listed.chunks(5).all(|piece| piece[1] <= pieces.sharing));
            for (query, span) in spans.iter().enumerate() {
                let own: Vec<_> =
                    listed.chunks(5).filter(|it| (it[0]..it[0] + it[1]).contains(&query)).collect();
                assert!(own.iter().map(|piece| piece[4]).eq(0..used[query]));
                let rows: Vec<_> = span.key_rows().collect();
                let seen = &rows[rows.len() - rows.len().min(window.unwrap_or(usize::MAX))..];
                assert!(own.iter().flat_map(|piece| piece[2]..piece[3]).eq(seen.iter().copied()));
            }
        }
    }
}
