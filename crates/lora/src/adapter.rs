//! A whole model's adapter, in one flat buffer.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};
use kernels::{Dropout, LowRank, floats};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::targets::kinds;
use crate::{Error, LoraConfig};

/// A linear layer that could get an adapter.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct LinearShape {
    /// Its full name in transformers, such as `model.layers.0.self_attn.q_proj`.
    pub name: String,
    /// `[outputs, inputs]`.
    pub dims: [usize; 2],
}

impl LinearShape {
    /// A layer whose weight is `[outputs, inputs]`.
    pub fn new(name: impl Into<String>, dims: [usize; 2]) -> Self {
        Self { name: name.into(), dims }
    }
}

/// One adapted layer's place in the buffer.
#[derive(Debug)]
pub(crate) struct Slot {
    pub layer: LinearShape,
    pub low_rank: LowRank,
}

impl Slot {
    /// `A`, as `[rank, inputs]`.
    pub fn a(&self) -> Range<usize> {
        self.low_rank.offset..self.low_rank.offset + self.low_rank.rank * self.layer.dims[1]
    }

    /// `Bᵀ`, as `[rank, outputs]`.
    pub fn b(&self) -> Range<usize> {
        self.a().end..self.a().end + self.low_rank.rank * self.layer.dims[0]
    }
}

/// The settings, and a slot for each of the model's layers that they choose.
#[derive(Debug)]
pub(crate) struct Layout {
    pub config: LoraConfig,
    pub slots: Vec<Option<Slot>>,
    pub length: usize,
}

impl Layout {
    pub fn new(config: LoraConfig, layers: &[LinearShape]) -> Result<Self, Error> {
        config.validate()?;
        let chosen = config.targets.select(layers)?;
        let sizes = config.sizes(&layers.iter().map(|layer| layer.name.as_str()).collect::<Vec<_>>())?;
        let (mut slots, mut length) = (Vec::new(), 0);
        for ((layer, chosen), (rank, scale)) in layers.iter().zip(chosen).zip(sizes) {
            let slot =
                chosen.then(|| Slot { layer: layer.clone(), low_rank: LowRank::new(length, rank, scale) });
            length = slot.as_ref().map_or(length, |slot| slot.b().end);
            slots.push(slot);
        }
        Ok(Self { config, slots, length })
    }

    pub fn adapted(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().flatten()
    }
}

/// Fills `A` as PEFT does: uniform within `1/√inputs`.
pub(crate) fn initialise(a: &mut [f32], inputs: usize, rng: &mut ChaCha8Rng) {
    let bound = 1.0 / (inputs as f32).sqrt();
    a.fill_with(|| (2.0 * rng.random::<f32>() - 1.0) * bound);
}

/// The trainable factors of every adapted layer, as one f32 buffer. Clones share it.
#[derive(Debug, Clone)]
pub struct Adapter<B: Backend> {
    pub(crate) layout: Arc<Layout>,
    pub(crate) factors: Tensor<B, 1>,
}

impl<B: Backend> Adapter<B> {
    /// A new adapter for a model with `layers`. It changes nothing until it is trained.
    pub fn new(
        config: LoraConfig,
        layers: &[LinearShape],
        seed: u64,
        device: &B::Device,
    ) -> Result<Self, Error> {
        let layout = Layout::new(config, layers)?;
        let (mut values, mut rng) = (vec![0.0; layout.length], ChaCha8Rng::seed_from_u64(seed));
        layout.adapted().for_each(|slot| initialise(&mut values[slot.a()], slot.layer.dims[1], &mut rng));
        Ok(Self::from_values(layout, values, device))
    }

    pub(crate) fn from_values(layout: Layout, values: Vec<f32>, device: &B::Device) -> Self {
        Self { factors: floats(values, [layout.length], DType::F32, device), layout: Arc::new(layout) }
    }

    /// Its settings.
    pub fn config(&self) -> &LoraConfig {
        &self.layout.config
    }

    /// Changes the dropout, which is the one setting that the factors do not depend on.
    pub fn with_dropout(self, dropout: f64, layers: &[LinearShape]) -> Result<Self, Error> {
        let layout = Layout::new(self.config().clone().with_dropout(dropout), layers)?;
        Ok(Self { layout: Arc::new(layout), ..self })
    }

    /// The number of trainable parameters.
    pub fn parameters(&self) -> usize {
        self.layout.length
    }

    /// The kinds of layer that it adapts, such as `q_proj`.
    pub fn adapted_kinds(&self) -> Vec<String> {
        kinds(self.layout.adapted().map(|slot| &slot.layer))
    }

    /// The buffer.
    pub fn factors(&self) -> &Tensor<B, 1> {
        &self.factors
    }

    /// The buffer, for an optimiser to update.
    pub fn factors_mut(&mut self) -> &mut Tensor<B, 1> {
        &mut self.factors
    }

    /// The same layout over other values, which may be on another backend, such as `Autodiff`.
    pub fn with_factors<Other: Backend>(&self, factors: Tensor<Other, 1>) -> Adapter<Other> {
        assert_eq!(factors.dims(), [self.layout.length], "the buffer's length");
        Adapter { layout: self.layout.clone(), factors }
    }

    /// Where the factors of the model's `layer`th linear layer are, if it is adapted.
    pub fn low_rank(&self, layer: usize) -> Option<LowRank> {
        self.layout.slots[layer].as_ref().map(|slot| slot.low_rank)
    }

    /// The mask on that layer's input at one step of a run, if there is dropout.
    pub fn dropout(&self, layer: usize, seed: u64, step: u64) -> Option<Dropout> {
        let probability = self.config().dropout as f32;
        (probability > 0.0).then(|| Dropout::new(probability, &[seed, step, layer as u64]))
    }
}
