//! Weighted sums of rows, which bring a mixture's experts back together.

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Int, Tensor};

use crate::tensors::to_indices;
use crate::{floats, indices};

/// For each token, the rows that it sums and their weights. Every row belongs to one token.
#[derive(Debug, Clone)]
pub struct Blend<B: Backend> {
    pub(crate) rows: Tensor<B, 1, Int>,
    /// f32. Without them, each is 1.
    pub(crate) weights: Option<Tensor<B, 1>>,
    pub(crate) per_token: usize,
}

impl<B: Backend> Blend<B> {
    /// Token `t` sums `rows[t·per_token..][..per_token]`, in that order. `rows` is a permutation.
    pub fn new(rows: &[u32], weights: &[f32], per_token: usize, device: &B::Device) -> Self {
        assert!(rows.len() == weights.len() && rows.len().is_multiple_of(per_token), "a blend's lengths");
        let mut taken = vec![false; rows.len()];
        assert!(rows.iter().all(|row| !std::mem::replace(&mut taken[*row as usize], true)), "a row repeats");
        let weights = floats(weights.to_vec(), [weights.len()], DType::F32, device);
        Self { rows: indices(rows, device), weights: Some(weights), per_token }
    }

    /// The plain sums of the same rows.
    pub fn unweighted(&self) -> Self {
        Self { weights: None, ..self.clone() }
    }

    pub(crate) fn count(&self) -> usize {
        self.rows.dims()[0]
    }

    pub(crate) fn tokens(&self) -> usize {
        self.count() / self.per_token
    }

    pub(crate) fn all_weights(&self) -> Tensor<B, 1> {
        let ones = || Tensor::ones([self.count()], (&self.rows.device(), DType::F32));
        self.weights.clone().unwrap_or_else(ones)
    }

    /// Each row's index in `rows` and `weights`. This waits for the device.
    pub(crate) fn entries(&self) -> Vec<u32> {
        let mut entries = vec![0; self.count()];
        (0..).zip(to_indices(self.rows.clone())).for_each(|(entry, row)| entries[row as usize] = entry);
        entries
    }
}
