//! A whole model's adapter, in one flat buffer.

use std::ops::Range;
use std::sync::Arc;

use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor};
use kernels::{Dropout, LowRank, Weight, floats};

use crate::layout::Layout;
use crate::targets::kinds;
use crate::{Error, KeyStyle, LinearShape, LoraConfig, TokenRows, start};

/// All that is trained in a model, as one f32 buffer. Clones share it.
///
/// A layer is named by its index among the `layers` that the adapter was made for. Methods panic on any other.
#[derive(Debug, Clone)]
pub struct Adapter<B: Backend> {
    pub(crate) layout: Arc<Layout>,
    pub(crate) factors: Tensor<B, 1>,
    /// Frozen tables that came with it and stand in for the model's, by their layers.
    pub(crate) saved_tables: Vec<(usize, Tensor<B, 2>)>,
}

impl<B: Backend> Adapter<B> {
    /// A new adapter for a model with `layers`. It changes nothing until it is trained.
    ///
    /// DoRA, trainable tokens and whole modules start from the model's weights, and so need [`over`](Self::over).
    pub fn new(
        config: LoraConfig,
        layers: &[LinearShape],
        seed: u64,
        device: &B::Device,
    ) -> Result<Self, Error> {
        Self::over(config, layers, &[], seed, device)
    }

    /// The same, given the frozen weight of each of `layers`, in order. Only those three read them.
    pub fn over(
        config: LoraConfig,
        layers: &[LinearShape],
        weights: &[Weight<B>],
        seed: u64,
        device: &B::Device,
    ) -> Result<Self, Error> {
        let layout = Layout::new(config, layers)?;
        layout.require_rows(layers, |_| false)?;
        let reads_weights =
            layout.config.decomposed || !layout.rows.is_empty() || layout.whole_layers().next().is_some();
        if reads_weights && weights.len() < layers.len() {
            return Err(Error::NeedsWeights);
        }
        let values = start::values(&layout, weights, seed);
        Ok(Self::from_values(layout, values, device))
    }

    pub(crate) fn from_values(layout: Layout, values: Vec<f32>, device: &B::Device) -> Self {
        let factors = floats(values, [layout.length], DType::F32, device);
        Self { factors, layout: Arc::new(layout), saved_tables: Vec::new() }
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
        let layout = &self.layout;
        let with_rows = layout.rows.iter().map(|rows| &layout.layers[rows.layer]);
        let whole = layout.whole_layers().map(|(layer, _)| layer);
        kinds(layout.adapted().map(|slot| &slot.layer).chain(with_rows).chain(whole))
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
        let moved = |(layer, table): &(usize, Tensor<B, 2>)| {
            (*layer, Tensor::from_data(table.to_data(), (&factors.device(), table.dtype())))
        };
        Adapter {
            layout: self.layout.clone(),
            saved_tables: self.saved_tables.iter().map(moved).collect(),
            factors,
        }
    }

    /// A copy, which updates in place cannot reach.
    pub fn snapshot(&self) -> Self {
        Self { factors: self.factors.clone() * 1.0, ..self.clone() }
    }

    /// Where the factors of the model's `layer`th linear layer are, if it is adapted. It is an
    /// operand of [`kernels::ops::linear`], with [`factors`](Self::factors). Those of a stack of experts
    /// follow the first one's, as [`kernels::ops::experts`] takes them. The embedding's are those of a head
    /// with the same weight.
    pub fn low_rank(&self, layer: usize) -> Option<LowRank> {
        Some(self.layout.slots[layer].as_ref()?.low_rank)
    }

    /// Where DoRA's magnitudes for that layer are in the buffer, if it has them.
    pub fn magnitudes(&self, layer: usize) -> Option<Range<usize>> {
        Some(self.layout.slots[layer].as_ref()?.magnitudes()).filter(|place| !place.is_empty())
    }

    /// The trained rows of that layer, if it is the embedding or the head and has any.
    pub fn token_rows(&self, layer: usize) -> Option<&TokenRows> {
        self.layout.token_rows(layer)
    }

    /// Where that layer's weight is in the buffer, row by row, if it is trained whole.
    pub fn whole(&self, layer: usize) -> Option<Range<usize>> {
        self.layout.wholes[layer].clone()
    }

    /// The same for a norm's weight or a bias, by its name in a checkpoint.
    pub fn whole_vector(&self, name: &str) -> Option<Range<usize>> {
        if self.config().modules_to_save.is_empty() {
            return None;
        }
        self.layout.whole_layers().find(|(layer, _)| layer.name == name).map(|(_, place)| place.clone())
    }

    /// The frozen table that stands in for that layer's, if PEFT saved one that differs from the model's.
    pub fn saved_table(&self, layer: usize) -> Option<&Tensor<B, 2>> {
        self.saved_tables.iter().find(|(own, _)| *own == layer).map(|(_, table)| table)
    }

    /// The mask on that layer's input at one step of a run, if there is dropout.
    pub fn dropout(&self, layer: usize, seed: u64, step: u64) -> Option<Dropout> {
        let probability = self.config().dropout as f32;
        (probability > 0.0).then(|| Dropout::new(probability, &[seed, step, layer as u64]))
    }
}
