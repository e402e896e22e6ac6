//! The operands of a gated delta-rule layer (Yang et al., 2024), as Qwen3.5 has it.

use std::ops::Range;

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};

use crate::tensors::update;
use crate::{Norm, indices};

/// Added to the squared length of a query or a key before it is scaled to 1.
pub(crate) const LENGTH_EPSILON: f32 = 1e-6;

/// The columns of the layer's input: queries, keys and values, which are convolved; the output's
/// gates; and for each value head the logit of its write strength, then that of its decay.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct DeltaHeads {
    /// The number of key heads, and of query heads. Each serves a run of neighbouring value heads.
    pub keys: usize,
    /// The width of a key or a query.
    pub key_size: usize,
    /// The number of value heads. Each has a `[key_size, value_size]` memory.
    pub values: usize,
    /// The width of a value.
    pub value_size: usize,
    /// The tokens that the convolution sees, the newest included.
    pub taps: usize,
}

impl DeltaHeads {
    /// The number and the width of each kind of head. `keys` must divide `values`.
    pub fn new([keys, key_size]: [usize; 2], [values, value_size]: [usize; 2], taps: usize) -> Self {
        assert!(key_size * values * value_size > 0 && values.is_multiple_of(keys) && taps > 1);
        Self { keys, key_size, values, value_size, taps }
    }

    /// The width of all value heads, which is also that of the output.
    pub fn value_width(&self) -> usize {
        self.values * self.value_size
    }

    /// The columns that are convolved.
    pub fn channels(&self) -> usize {
        2 * self.keys * self.key_size + self.value_width()
    }

    /// The width of the input.
    pub fn width(&self) -> usize {
        self.channels() + self.value_width() + 2 * self.values
    }

    /// The bytes of one sequence's [`DeltaState`].
    pub fn state_bytes(&self) -> usize {
        4 * self.state_widths().iter().sum::<usize>()
    }

    pub(crate) fn state_widths(&self) -> [usize; 2] {
        [self.key_size * self.value_width(), (self.taps - 1) * self.channels()]
    }

    pub(crate) fn group(&self) -> usize {
        self.values / self.keys
    }

    pub(crate) fn query_scale(&self) -> f32 {
        1.0 / (self.key_size as f32).sqrt()
    }

    /// The columns of the queries, keys, values, gates, strengths and decays.
    pub(crate) fn sections(&self) -> [Range<usize>; 6] {
        let (keys, values, mut end) = (self.keys * self.key_size, self.value_width(), 0);
        [keys, keys, values, values, self.values, self.values].map(|width| {
            end += width;
            end - width..end
        })
    }
}

/// The layer's frozen parameters, all f32.
///
/// Queries, keys and values pass through a causal convolution and SiLU, and queries and keys are
/// scaled to unit length. Each token then updates each head's memory `S`, and reads it:
///
/// ```text
/// α = exp(-rate·softplus(decay + bias))    S ← αS + sigmoid(strength)·kᵀ(v - k·αS)
/// output = norm(q·S / √key_size)·silu(gate)
/// ```
#[derive(Debug, Clone)]
pub struct DeltaNet<B: Backend> {
    /// The layout of the input.
    pub heads: DeltaHeads,
    /// `[taps, channels]`, the oldest token's tap first.
    pub convolution: Tensor<B, 2>,
    /// `[value heads]`.
    pub decay_rates: Tensor<B, 1>,
    /// `[value heads]`.
    pub decay_biases: Tensor<B, 1>,
    /// Over each value head.
    pub norm: Norm<B>,
}

/// All that a layer remembers of each sequence, in f32, in numbered slots.
#[derive(Debug, Clone)]
pub struct DeltaState<B: Backend> {
    /// `[slots, value heads · key_size · value_size]`.
    pub(crate) memory: Tensor<B, 2>,
    /// `[slots, (taps - 1) · channels]`: the convolution's last inputs, oldest first.
    pub(crate) recent: Tensor<B, 2>,
}

impl<B: Backend> DeltaState<B> {
    /// `slots` sequences that have read nothing.
    pub fn new(heads: DeltaHeads, slots: usize, device: &B::Device) -> Self {
        let [memory, recent] =
            heads.state_widths().map(|width| Tensor::zeros([slots, width], (device, DType::F32)));
        Self { memory, recent }
    }

    /// Adds empty slots until there are `slots`.
    pub fn reserve(&mut self, slots: usize) {
        for part in [&mut self.memory, &mut self.recent] {
            let ([rows, width], device) = (part.dims(), part.device());
            if rows < slots {
                let more = Tensor::zeros([slots - rows, width], (&device, DType::F32));
                update(part, |part| Tensor::cat(vec![part, more], 0));
            }
        }
    }

    /// Makes `slot` a copy of `source`, or empty.
    pub fn start(&mut self, slot: usize, source: Option<usize>) {
        for part in [&mut self.memory, &mut self.recent] {
            let (width, device) = (part.dims()[1], part.device());
            let row = match source {
                // Unlike a slice, this shares nothing with `part`, which can then change in place.
                Some(source) => part.clone().select(0, indices(&[source as u32], &device)),
                None => Tensor::zeros([1, width], (&device, DType::F32)),
            };
            update(part, |part| part.slice_assign([slot..slot + 1, 0..width], row));
        }
    }
}
