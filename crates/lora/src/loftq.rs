//! LoftQ (Li et al., 2023): factors that start by making up for the weight's quantisation.
//!
//! This is its single step, which leaves the base as it is, so that the adapter fits the model that
//! anybody gets by quantising the same checkpoint.

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};
use kernels::{floats, to_floats};

use crate::{Adapter, LayerKind};

/// A quantisation error's spectrum is nearly flat, so the best subspace is found slowly, but one
/// within a few percent of its worth is found in this many rounds.
const ROUNDS: usize = 12;

/// Gram-Schmidt. A row that depends on those above it becomes zero.
fn orthonormalise(rows: &mut [f32], width: usize) {
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| f64::from(a * b)).sum::<f64>() as f32;
    for start in (0..rows.len()).step_by(width) {
        let (above, rest) = rows.split_at_mut(start);
        let row = &mut rest[..width];
        let before = dot(row, row);
        for other in above.chunks(width) {
            let along = dot(row, other);
            row.iter_mut().zip(other).for_each(|(value, other)| *value -= along * other);
        }
        let after = dot(row, row);
        let scale = if after > 1e-8 * before { after.sqrt().recip() } else { 0.0 };
        row.iter_mut().for_each(|value| *value *= scale);
    }
}

impl<B: Backend> Adapter<B> {
    /// LoftQ: makes each adapted module of a new adapter add nearly the best approximation of its rank
    /// to `error(layer)`: the original weight less the quantised one, in f32.
    pub fn fit_errors<E>(
        &mut self,
        mut error: impl FnMut(usize) -> Result<Tensor<B, 2>, E>,
    ) -> Result<(), E> {
        let (device, mut values) = (self.factors.device(), to_floats(self.factors.clone()));
        for (layer, slot) in self.layout.slots.iter().enumerate() {
            let Some(slot) = slot.as_ref().filter(|slot| slot.layer.kind == LayerKind::Module) else {
                continue;
            };
            let error = error(layer)?;
            let ([outputs, inputs], rank) = (slot.layer.dims, slot.low_rank.rank);
            let project = |basis: &[f32]| {
                floats::<B, 2>(basis.to_vec(), [rank, inputs], DType::F32, &device)
                    .matmul(error.clone().transpose())
            };
            // Subspace iteration, from the random `A`.
            let mut basis = values[slot.a(0)].to_vec();
            for _ in 0..ROUNDS {
                basis = to_floats(project(&basis).matmul(error.clone()));
                orthonormalise(&mut basis, inputs);
            }
            let images = to_floats(project(&basis));
            for (row, (direction, image)) in basis.chunks(inputs).zip(images.chunks(outputs)).enumerate() {
                // Both factors get the same length. A direction with nothing in it keeps its random start.
                let length = image.iter().map(|value| value * value).sum::<f32>().sqrt();
                if length > 0.0 {
                    let share = (length / slot.low_rank.scale).sqrt();
                    let mut write = |start: usize, from: &[f32], scale: f32| {
                        values[start + row * from.len()..]
                            .iter_mut()
                            .zip(from)
                            .for_each(|(to, from)| *to = from * scale);
                    };
                    write(slot.a(0).start, direction, share);
                    write(slot.b(0).start, image, share / length);
                }
            }
        }
        self.factors = floats(values, [self.layout.length], DType::F32, &device);
        Ok(())
    }
}
