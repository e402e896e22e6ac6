//! A whole model's adapter, in one flat buffer.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};
use kernels::{Dropout, LowRank, Weight, floats, indices, to_floats};
use rand::rngs::ChaCha8Rng;
use rand::{RngExt, SeedableRng};

use crate::layout::Layout;
use crate::targets::kinds;
use crate::{Error, KeyStyle, LayerKind, LinearShape, LoraConfig, TokenRows};

/// Fills `A` as PEFT does: uniform within `1/√inputs`.
pub(crate) fn initialise(a: &mut [f32], inputs: usize, rng: &mut ChaCha8Rng) {
    let bound = 1.0 / (inputs as f32).sqrt();
    a.fill_with(|| (2.0 * rng.random::<f32>() - 1.0) * bound);
}

/// The trainable factors of every adapted layer, as one f32 buffer. Clones share it.
///
/// A layer is named by its index among the `layers` that the adapter was made for. Methods panic on any other.
#[derive(Debug, Clone)]
pub struct Adapter<B: Backend> {
    pub(crate) layout: Arc<Layout>,
    pub(crate) factors: Tensor<B, 1>,
}

impl<B: Backend> Adapter<B> {
    /// A new adapter for a model with `layers`. It changes nothing until it is trained.
    ///
    /// DoRA and trainable tokens start from the model's weights, and so need [`over`](Self::over).
    pub fn new(
        config: LoraConfig,
        layers: &[LinearShape],
        seed: u64,
        device: &B::Device,
    ) -> Result<Self, Error> {
        Self::over(config, layers, &[], seed, device)
    }

    /// The same, given the frozen weight of each of `layers`, in order. Only DoRA and trainable tokens read them.
    pub fn over(
        config: LoraConfig,
        layers: &[LinearShape],
        weights: &[Weight<B>],
        seed: u64,
        device: &B::Device,
    ) -> Result<Self, Error> {
        let reads_weights =
            config.decomposed || !config.embedding_tokens.is_empty() || !config.head_tokens.is_empty();
        if reads_weights && weights.len() < layers.len() {
            return Err(Error::NeedsWeights);
        }
        let layout = Layout::new(config, layers)?;
        let (mut values, mut rng) = (vec![0.0; layout.length], ChaCha8Rng::seed_from_u64(seed));
        for (layer, slot) in layout.slots.iter().enumerate() {
            let Some(slot) = slot else { continue };
            for copy in 0..slot.layer.copies() {
                initialise(&mut values[slot.a(copy)], slot.layer.dims[1], &mut rng);
            }
            if layout.config.decomposed {
                let lengths = weights[layer].decode(DType::F32).square().sum_dim(1).sqrt();
                values[slot.magnitudes()].copy_from_slice(&to_floats(lengths));
            }
        }
        for (_, rows) in &layout.tables {
            let table = match &weights[rows.layer] {
                Weight::Dense(table) => table.clone(),
                packed => packed.decode(DType::F32),
            };
            values[rows.place.clone()]
                .copy_from_slice(&to_floats(table.select(0, indices(&rows.tokens, device))));
        }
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

    /// Changes how its files will name the layers.
    pub fn with_key_style(self, key_style: KeyStyle, layers: &[LinearShape]) -> Result<Self, Error> {
        let layout = Layout::new(LoraConfig { key_style, ..self.config().clone() }, layers)?;
        Ok(Self { layout: Arc::new(layout), ..self })
    }

    /// The number of trainable parameters.
    pub fn parameters(&self) -> usize {
        self.layout.length
    }

    /// The kinds of layer that it adapts, such as `q_proj`.
    pub fn adapted_kinds(&self) -> Vec<String> {
        kinds(
            self.layout
                .adapted()
                .map(|slot| &slot.layer)
                .chain(self.layout.tables.iter().map(|(layer, _)| layer)),
        )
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

    /// Where the factors of the model's `layer`th linear layer are, if it is adapted. It is an
    /// operand of [`kernels::ops::linear`], with [`factors`](Self::factors). Those of a stack of experts
    /// follow the first one's, as [`kernels::ops::experts`] takes them.
    pub fn low_rank(&self, layer: usize) -> Option<LowRank> {
        Some(self.layout.slots[layer].as_ref()?.low_rank)
    }

    /// Where DoRA's magnitudes for that layer are in the buffer, if it has them.
    pub fn magnitudes(&self, layer: usize) -> Option<Range<usize>> {
        Some(self.layout.slots[layer].as_ref()?.magnitudes()).filter(|place| !place.is_empty())
    }

    /// The trained rows of the embedding or of the head, if there are any.
    pub fn token_rows(&self, table: &LayerKind) -> Option<&TokenRows> {
        self.layout.tables.iter().find(|(layer, _)| layer.kind == *table).map(|(_, rows)| rows)
    }

    /// The mask on that layer's input at one step of a run, if there is dropout.
    pub fn dropout(&self, layer: usize, seed: u64, step: u64) -> Option<Dropout> {
        let probability = self.config().dropout as f32;
        (probability > 0.0).then(|| Dropout::new(probability, &[seed, step, layer as u64]))
    }
}
