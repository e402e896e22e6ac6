//! Sharing out the cache's rows.

use std::ops::Range;

/// The free runs of rows, in order, none touching the next.
pub(super) struct FreeRows(Vec<Range<usize>>);

impl FreeRows {
    pub fn new(count: usize) -> Self {
        Self(std::iter::once(0..count).collect())
    }

    /// The first run that is long enough.
    pub fn has(&self, count: usize) -> bool {
        self.0.iter().any(|run| run.len() >= count)
    }

    pub fn take(&mut self, count: usize) -> Option<Range<usize>> {
        let run = self.0.iter_mut().find(|run| run.len() >= count)?;
        run.start += count;
        Some(run.start - count..run.start)
    }

    pub fn give_back(&mut self, rows: Range<usize>) {
        self.0.push(rows);
        self.0.retain(|run| !run.is_empty());
        self.0.sort_by_key(|run| run.start);
        self.0.dedup_by(|later, earlier| {
            let touches = earlier.end == later.start;
            if touches {
                earlier.end = later.end;
            }
            touches
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn returned_rows_join_their_neighbours() {
        let mut free = FreeRows::new(10);
        let [first, second, third] = [3, 4, 3].map(|count| free.take(count).unwrap());
        assert_eq!((&second, free.take(1)), (&(3..7), None));
        free.give_back(third);
        free.give_back(first);
        assert_eq!(free.take(4), None);
        free.give_back(second);
        assert_eq!(free.take(10), Some(0..10));
    }
}
