//! Tensors from a checkpoint to a device, one at a time, quantised on the way.

use std::num::NonZeroUsize;

use burn::tensor::{DType, Tensor, TensorData};
use kernels::{Norm, Part, Weight};
use lora::{LayerKind, LinearShape};
use nf4_quant::{Int8Matrix, Nf4Backend, Nf4Matrix};

use crate::checkpoint::Checkpoint;
use crate::config::MixtureConfig;
use crate::layers::Linear;
use crate::stored::Stored;
use crate::{Error, Matrices, ModelConfig, random};

/// How the decoder's linear layers are held. The embedding, the head and routers are never
/// quantised, and a weight that the checkpoint has already packed stays as it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// NF4 with double quantisation.
    Nf4,
    /// Eight bits, with a scale for each row.
    Int8,
    /// In the compute type.
    None,
}

/// How to load a model.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct LoadOptions {
    /// How linear layers are held.
    pub quantization: Quantization,
    /// The type of activations and of dense weights: f32, bf16 or f16.
    pub dtype: DType,
    /// Makes up the weights, so that a config alone will do. For measuring speed and memory.
    pub random_weights: bool,
    /// Keeps the embedding table in host memory, unless it is the head too.
    pub offload_embedding: bool,
    /// The most tokens that go through an MLP together, except in a layer that keeps its activations.
    pub mlp_chunk_tokens: Option<NonZeroUsize>,
}

impl LoadOptions {
    /// The two choices that every model needs.
    pub fn new(quantization: Quantization, dtype: DType) -> Self {
        Self { quantization, dtype, random_weights: false, offload_embedding: false, mlp_chunk_tokens: None }
    }

    /// Sets whether the weights are made up.
    #[doc(hidden)]
    pub fn with_random_weights(self, random_weights: bool) -> Self {
        Self { random_weights, ..self }
    }
}

/// What a loaded model's matrices amount to.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WeightSummary {
    /// All parameters. A tied head counts once.
    pub parameters: usize,
    /// Those that the checkpoint had already packed.
    pub prequantized: usize,
    /// The form that it had packed them in.
    pub stored_as: Option<Quantization>,
    /// Their memory on the device.
    pub bytes: usize,
    /// The memory of those that stay on the host.
    pub offloaded_bytes: usize,
}

pub(crate) struct Loader<'a, B: Nf4Backend> {
    pub checkpoint: Checkpoint,
    pub options: &'a LoadOptions,
    pub device: &'a B::Device,
    pub on_progress: &'a mut dyn FnMut(usize, usize),
    /// The linear layers so far. An adapter refers to each by its index here.
    pub linears: Vec<LinearShape>,
    /// Each one's weight, or the first of its stack.
    pub frozen: Vec<Weight<B>>,
    pub summary: WeightSummary,
    /// Matrices that stand in for the checkpoint's.
    pub given: Matrices<B>,
}

impl<'a, B: Nf4Backend> Loader<'a, B> {
    pub fn new(
        checkpoint: Checkpoint,
        options: &'a LoadOptions,
        device: &'a B::Device,
        on_progress: &'a mut dyn FnMut(usize, usize),
    ) -> Self {
        let (linears, frozen, summary, given) = Default::default();
        Self { checkpoint, options, device, on_progress, linears, frozen, summary, given }
    }

    pub fn count(&mut self, parameters: usize, bytes: usize) {
        self.summary.parameters += parameters;
        self.summary.bytes += bytes;
        let (done, total) = self.checkpoint.progress();
        if total > 0 {
            (self.on_progress)(done, total);
        }
    }

    pub fn upload<const D: usize>(&mut self, data: TensorData, dtype: DType) -> Tensor<B, D> {
        self.count(data.num_elements(), data.num_elements() * dtype.size());
        Tensor::from_data(data, (self.device, dtype))
    }

    /// A bias or a norm's weight, in f32.
    pub fn vector(&mut self, name: &str, width: usize) -> Result<Tensor<B, 1>, Error> {
        let data = self.checkpoint.take_floats(name, &[width])?;
        Ok(self.upload(data, DType::F32))
    }

    pub fn norm(&mut self, name: &str, width: usize, model: &ModelConfig) -> Result<Norm<B>, Error> {
        let weight = self.vector(&format!("{name}.weight"), width)?;
        let weight = if model.norm_offset == 0.0 { weight } else { weight + model.norm_offset };
        Ok(Norm { weight, epsilon: model.epsilon })
    }

    /// Moves a matrix to the device as it is.
    pub fn place(&mut self, stored: Stored) -> Weight<B> {
        let (bytes, form, weight) = match stored {
            Stored::Floats(data) => return Weight::Dense(self.upload(data, self.options.dtype)),
            Stored::Nf4(matrix) => (matrix.bytes(), Quantization::Nf4, B::nf4_weight(matrix, self.device)),
            Stored::Int8(matrix) => (matrix.bytes(), Quantization::Int8, B::int8_weight(matrix, self.device)),
        };
        let parameters = weight.dims().iter().product();
        if self.checkpoint.is_quantized() {
            self.summary.prequantized += parameters;
            self.summary.stored_as = Some(form);
        }
        self.count(parameters, bytes);
        weight
    }

    /// A matrix that is about to be packed. A made-up one is made in its packed form.
    fn take(&mut self, name: &str, dims: [usize; 2]) -> Result<Stored, Error> {
        if self.options.random_weights && self.options.quantization == Quantization::Nf4 {
            return Ok(Stored::Nf4(Nf4Matrix::random(dims, random::BOUND, random::hash(name))));
        }
        Stored::take(&mut self.checkpoint, name, dims)
    }

    /// Moves a matrix to the device, quantised as the options ask.
    fn pack(&mut self, name: &str, stored: Stored) -> Result<Weight<B>, Error> {
        let packed = match (stored, self.options.quantization) {
            // A quantised checkpoint's makers left its dense layers dense on purpose.
            (stored, _) if self.checkpoint.is_quantized() => Ok(stored),
            (Stored::Floats(data), Quantization::Nf4) => B::nf4_quantize(&data, self.device).map(Stored::Nf4),
            (Stored::Floats(data), Quantization::Int8) => Int8Matrix::quantize(&data).map(Stored::Int8),
            (stored, _) => Ok(stored),
        };
        let packed = packed.map_err(|source| self.checkpoint.unusable(name, source))?;
        Ok(self.place(packed))
    }

    /// Lists a layer as one that adapters can change, and returns its index.
    pub fn register(&mut self, name: String, kind: LayerKind, weight: &Weight<B>) -> usize {
        self.linears.push(LinearShape::new(name, weight.dims()).with_kind(kind));
        self.frozen.push(weight.clone());
        self.linears.len() - 1
    }

    /// Layers under `parent` that share an input, each a name and its outputs.
    pub fn linear(
        &mut self,
        parent: &str,
        inputs: usize,
        layers: &[(&str, usize)],
        bias: bool,
    ) -> Result<Linear<B>, Error> {
        let (first, mut parts) = (self.linears.len(), Vec::new());
        for &(name, outputs) in layers {
            let (name, weight) = (format!("{parent}.{name}"), format!("{parent}.{name}.weight"));
            let weight = match self.given.remove(&name) {
                Some(mut given) => given.remove(0),
                None => {
                    self.take(&weight, [outputs, inputs]).and_then(|stored| self.pack(&weight, stored))?
                }
            };
            let bias = bias.then(|| self.vector(&format!("{name}.bias"), outputs)).transpose()?;
            self.register(name, LayerKind::Module, &weight);
            parts.push(Part::new(weight, bias));
        }
        Ok(Linear::new(parts, first, 0))
    }

    /// The router of the mixture `parent`.
    pub fn router(
        &mut self,
        parent: &str,
        inputs: usize,
        mixture: &MixtureConfig,
    ) -> Result<Linear<B>, Error> {
        let name = format!("{parent}.gate.weight");
        let weight = match self.given.remove(&name) {
            Some(mut given) => given.remove(0),
            None => Stored::take(&mut self.checkpoint, &name, [mixture.experts, inputs])
                .map(|own| self.place(own))?,
        };
        let layer = self.register(name, parameter(parent, &["gate"], 1, mixture), &weight);
        Ok(Linear::new(vec![Part::new(weight, None)], layer, 0))
    }

    /// One matrix of `dims` for each expert: from the stack `fused`, or from each expert's `modules`.
    pub fn experts(
        &mut self,
        parent: &str,
        fused: &str,
        modules: &[&str],
        dims: [usize; 2],
        mixture: &MixtureConfig,
    ) -> Result<Vec<Linear<B>>, Error> {
        let name = format!("{parent}.{fused}");
        let mut weights = self.given.remove(&name).unwrap_or_default();
        let is_stacked = self.checkpoint.has(&name);
        for expert in weights.len()..mixture.experts {
            if is_stacked {
                let own =
                    self.checkpoint.take_from_stack(&name, [mixture.experts, dims[0], dims[1]], expert)?;
                weights.push(self.pack(&name, Stored::Floats(own))?);
                continue;
            }
            let own = |module: &str| format!("{parent}.{expert}.{module}.weight");
            // Made-up weights come fused, as published ones do.
            let modules = if self.options.random_weights { &modules[..1] } else { modules };
            let dims = [dims[0] / modules.len(), dims[1]];
            let mut stored = self.take(&own(modules[0]), dims)?;
            for name in modules[1..].iter().map(|module| own(module)) {
                let joined = stored.stack(self.take(&name, dims)?);
                stored =
                    joined.ok_or_else(|| self.checkpoint.mismatch(&name, "cannot be joined to its gate"))?;
            }
            weights.push(self.pack(&own(modules[0]), stored)?);
        }
        let layer = self.register(name, parameter(parent, modules, mixture.experts, mixture), &weights[0]);
        Ok((0..)
            .zip(weights)
            .map(|(expert, weight)| Linear::new(vec![Part::new(weight, None)], layer, expert))
            .collect())
    }
}

/// A parameter that was once the `modules` of `parent`.
fn parameter(parent: &str, modules: &[&str], copies: usize, mixture: &MixtureConfig) -> LayerKind {
    let former = modules.iter().filter(|_| mixture.keeps_former_names);
    LayerKind::Parameter { copies, former_names: former.map(|module| format!("{parent}.{module}")).collect() }
}
