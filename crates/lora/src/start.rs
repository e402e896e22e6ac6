//! The values that a new adapter starts with.

use std::f32::consts::TAU;

use burn::tensor::DType;
use burn::tensor::backend::Backend;
use kernels::{Weight, indices, to_floats};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::layout::Layout;
use crate::{LayerKind, NewToken};

/// A row that no token has starts as the mean of this many.
const SAMPLED_ROWS: usize = 256;

/// Fills `A` as PEFT does: uniform within `1/√inputs`.
pub(crate) fn initialise(a: &mut [f32], inputs: usize, rng: &mut ChaCha8Rng) {
    let bound = 1.0 / (inputs as f32).sqrt();
    a.fill_with(|| (2.0 * rng.random::<f32>() - 1.0) * bound);
}

/// By Box and Muller's transform.
fn standard_normal(rng: &mut ChaCha8Rng) -> f32 {
    (-2.0 * (1.0 - rng.random::<f32>()).ln()).sqrt() * (TAU * rng.random::<f32>()).cos()
}

/// The whole buffer. `weights` are read only for what starts from them.
pub(crate) fn values<B: Backend>(layout: &Layout, weights: &[Weight<B>], seed: u64) -> Vec<f32> {
    let (mut values, mut rng) = (vec![0.0; layout.length], ChaCha8Rng::seed_from_u64(seed));
    let new_tokens = &layout.config.new_tokens;
    for (index, layer) in layout.layers.iter().enumerate().filter(|(index, _)| layout.twin(*index).is_none())
    {
        if let Some(slot) = &layout.slots[index] {
            for copy in 0..layer.copies() {
                match layer.kind {
                    LayerKind::Embedding => values[slot.a(copy)].fill_with(|| standard_normal(&mut rng)),
                    _ => initialise(&mut values[slot.a(copy)], layer.dims[1], &mut rng),
                }
            }
            if layout.config.decomposed {
                let lengths = weights[index].decode(DType::F32).square().sum_dim(1).sqrt();
                values[slot.magnitudes()].copy_from_slice(&to_floats(lengths));
            }
        }
        if let Some(place) = layout.wholes[index].clone() {
            let (own, width, frozen) = (&mut values[place], layer.dims[1], &weights[index]);
            let held = match frozen {
                Weight::Dense(dense) => to_floats(dense.clone()),
                packed => to_floats(packed.decode(DType::F32)),
            };
            let shared = held.len().min(own.len());
            own[..shared].copy_from_slice(&held[..shared]);
            if layer.is_table() {
                let grown = frozen.dims()[0] as u32..layer.dims[0] as u32;
                let fresh: Vec<u32> = new_tokens.iter().map(|token| token.id).chain(grown).collect();
                for (token, row) in fresh.iter().zip(rows(frozen, &fresh, new_tokens).chunks(width)) {
                    own[*token as usize * width..][..width].copy_from_slice(row);
                }
            }
        }
    }
    for own in &layout.rows {
        values[own.place.clone()].copy_from_slice(&rows(&weights[own.layer], &own.tokens, new_tokens));
    }
    values
}

/// The first values of the rows of `tokens`, one after another.
fn rows<B: Backend>(table: &Weight<B>, tokens: &[u32], new_tokens: &[NewToken]) -> Vec<f32> {
    if tokens.is_empty() {
        return Vec::new();
    }
    let [count, width] = table.dims();
    let sources = |token: &u32| {
        let new = new_tokens.iter().find(|new| new.id == *token);
        let mut pieces = new.map_or(vec![*token], |new| new.pieces.clone());
        pieces.retain(|piece| (*piece as usize) < count);
        if pieces.is_empty() {
            pieces.extend((0..count as u32).step_by(count.div_ceil(SAMPLED_ROWS)));
        }
        pieces
    };
    let sources: Vec<Vec<u32>> = tokens.iter().map(sources).collect();
    let table = match table {
        Weight::Dense(table) => table.clone(),
        packed => packed.decode(DType::F32),
    };
    let all = indices(&sources.concat(), &table.device());
    let found = to_floats(table.select(0, all));
    let (mut found, mut means) = (found.chunks(width), vec![0.0; tokens.len() * width]);
    for (mean, pieces) in means.chunks_mut(width).zip(&sources) {
        for row in found.by_ref().take(pieces.len()) {
            mean.iter_mut().zip(row).for_each(|(sum, value)| *sum += value);
        }
        mean.iter_mut().for_each(|sum| *sum /= pieces.len() as f32);
    }
    means
}
