//! Weighted sums of rows, which bring a mixture's experts back together.

use std::sync::Arc;

/// For each token, the rows that it sums and their weights. Every row belongs to one token.
#[derive(Debug, Clone, PartialEq)]
pub struct Blend {
    pub(crate) rows: Arc<[u32]>,
    pub(crate) weights: Arc<[f32]>,
    pub(crate) per_token: usize,
}

impl Blend {
    /// Token `t` sums `rows[t·per_token..][..per_token]`, in that order. `rows` is a permutation.
    pub fn new(rows: &[u32], weights: &[f32], per_token: usize) -> Self {
        assert!(rows.len() == weights.len() && rows.len().is_multiple_of(per_token), "a blend's lengths");
        let mut taken = vec![false; rows.len()];
        assert!(rows.iter().all(|row| !std::mem::replace(&mut taken[*row as usize], true)), "a row repeats");
        Self { rows: rows.into(), weights: weights.into(), per_token }
    }

    pub(crate) fn tokens(&self) -> usize {
        self.rows.len() / self.per_token
    }

    /// Each row's index in `rows` and `weights`.
    pub(crate) fn entries(&self) -> Vec<u32> {
        let mut entries = vec![0; self.rows.len()];
        (0..).zip(self.rows.iter()).for_each(|(entry, row)| entries[*row as usize] = entry);
        entries
    }
}
