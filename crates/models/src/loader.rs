//! Tensors from a checkpoint to a device, one at a time, quantised on the way.

use std::collections::BTreeMap;
use std::num::NonZeroUsize;
use std::sync::Arc;

use burn::tensor::{DType, Tensor, TensorData};
use kernels::{Norm, Weight};
use lora::LinearShape;
use nf4_quant::{Int8Matrix, Nf4Backend, Nf4Matrix};

use crate::checkpoint::Checkpoint;
use crate::description::{MatrixSpec, NormConfig, Transform, VectorSpec};
use crate::embedding::{Embedding, HostTable};
use crate::rotary::RotaryTables;
use crate::stored::Stored;
use crate::{Error, ModelConfig, random};

/// Each linear layer's matrices, by its name in [`Model::linear_layers`](crate::Model::linear_layers).
pub type Matrices<B> = BTreeMap<String, Vec<Weight<B>>>;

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
    /// Asks an engine to load with [`Model::load_sharded`](crate::Model::load_sharded).
    pub shard_weights: bool,
}

impl LoadOptions {
    /// The two choices that every model needs.
    pub fn new(quantization: Quantization, dtype: DType) -> Self {
        Self {
            quantization,
            dtype,
            random_weights: false,
            offload_embedding: false,
            mlp_chunk_tokens: None,
            shard_weights: false,
        }
    }

    /// Sets [`random_weights`](Self::random_weights).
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

/// Takes the layers' NF4 matrices in place of a device, to spread them over several.
pub trait Sharding<B: Nf4Backend> {
    /// What stands for `matrix` in the model.
    fn hold(&mut self, matrix: Nf4Matrix) -> Weight<B>;

    /// Says that the matrices since the last call make a layer.
    fn end_layer(&mut self);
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
    /// Each norm's weight and each bias as it is stored, by its name.
    pub vectors: BTreeMap<String, Tensor<B, 1>>,
    pub summary: WeightSummary,
    pub rotary: RotaryTables<B>,
    /// Matrices that stand in for the checkpoint's.
    pub given: Matrices<B>,
    /// Whether made-up experts are in MXFP4.
    pub makes_up_mxfp4: bool,
    pub sharding: Option<&'a mut dyn Sharding<B>>,
}

impl<'a, B: Nf4Backend> Loader<'a, B> {
    pub fn new(
        checkpoint: Checkpoint,
        options: &'a LoadOptions,
        device: &'a B::Device,
        on_progress: &'a mut dyn FnMut(usize, usize),
    ) -> Self {
        let (linears, frozen, summary, given) = Default::default();
        let rotary = RotaryTables::new();
        Self {
            checkpoint,
            options,
            device,
            on_progress,
            linears,
            frozen,
            vectors: BTreeMap::new(),
            summary,
            rotary,
            given,
            makes_up_mxfp4: false,
            sharding: None,
        }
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

    /// In f32.
    pub fn vector(&mut self, spec: &VectorSpec) -> Result<Tensor<B, 1>, Error> {
        let data = self.checkpoint.take_floats(&spec.name, &spec.shape)?;
        let stored = self.upload(data, DType::F32);
        self.vectors.insert(spec.name.clone(), stored.clone());
        Ok(match spec.transform {
            Transform::Identity => stored,
            Transform::AddOne => stored + 1.0,
            Transform::NegativeExp => stored.exp().neg(),
        })
    }

    pub fn norm(&mut self, config: &NormConfig) -> Result<Norm<B>, Error> {
        self.scaled_norm(config, 1.0)
    }

    fn scaled_norm(&mut self, config: &NormConfig, gain: f32) -> Result<Norm<B>, Error> {
        let (weight, scale) = (self.vector(&config.weight)?, config.scale * gain);
        Ok(Norm { weight: if scale == 1.0 { weight } else { weight * scale }, epsilon: config.epsilon })
    }

    /// The norm before the head. The head is linear, so the logits' scale goes into this one's weight.
    pub fn last_norm(&mut self, model: &ModelConfig) -> Result<Norm<B>, Error> {
        self.scaled_norm(&model.norm, model.logit_scale)
    }

    /// A table that stays in host memory.
    pub fn keep_on_host(&mut self, rows: TensorData) -> Embedding<B> {
        self.count(rows.num_elements(), 0);
        self.summary.offloaded_bytes += rows.as_bytes().len();
        Embedding::Host(Arc::new(HostTable { rows, device: self.device.clone() }))
    }

    /// Moves a matrix to the device as it is.
    pub fn place(&mut self, stored: Stored) -> Weight<B> {
        let (bytes, form, weight) = match stored {
            Stored::Floats(data) => return Weight::Dense(self.upload(data, self.options.dtype)),
            // Nothing else of its checkpoint is packed, and the options still say how the rest is held.
            Stored::Mxfp4(matrix) => {
                self.count(matrix.dims().iter().product(), matrix.bytes());
                return B::mxfp4_weight(matrix, self.device);
            }
            Stored::Nf4(matrix) => match &mut self.sharding {
                Some(sharding) => (matrix.bytes(), Quantization::Nf4, sharding.hold(matrix)),
                None => (matrix.bytes(), Quantization::Nf4, B::nf4_weight(matrix, self.device)),
            },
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

    fn makes_up_nf4(&self) -> bool {
        self.options.random_weights && self.options.quantization == Quantization::Nf4
    }

    /// A matrix that is about to be packed. A made-up one is made in its packed form.
    fn take(&mut self, name: &str, dims: [usize; 2]) -> Result<Stored, Error> {
        if self.makes_up_nf4() {
            return Ok(Stored::Nf4(random::nf4(name, dims)));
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

    /// Lists a layer as one that adapters can change.
    fn register(&mut self, spec: &MatrixSpec, weight: &Weight<B>) {
        self.linears.push(spec.linear_shape());
        self.frozen.push(weight.clone());
    }

    /// A layer's matrix, or each of its stack's. The layer is then the last of `linears`.
    pub fn matrices(&mut self, spec: &MatrixSpec) -> Result<Vec<Weight<B>>, Error> {
        let weights = match self.given.remove(&spec.name) {
            Some(given) => given,
            None if self.makes_up_mxfp4 && spec.is_stack() => {
                let matrix = random::mxfp4(&spec.name, spec.dims);
                (0..spec.copies()).map(|_| self.place(Stored::Mxfp4(matrix.clone()))).collect()
            }
            // Making up each of a large mixture's experts would take minutes. Each still has its own memory.
            None if self.makes_up_nf4() && spec.is_stack() => {
                let matrix = random::nf4(&spec.tensor_name(), spec.dims);
                (0..spec.copies()).map(|_| self.place(Stored::Nf4(matrix.clone()))).collect()
            }
            None => (0..spec.copies()).map(|copy| self.matrix(spec, copy)).collect::<Result<_, _>>()?,
        };
        self.register(spec, &weights[0]);
        Ok(weights)
    }

    fn matrix(&mut self, spec: &MatrixSpec, copy: usize) -> Result<Weight<B>, Error> {
        let (name, [outputs, inputs]) = (spec.tensor_name(), spec.dims);
        if !spec.is_packable() {
            return Stored::take(&mut self.checkpoint, &name, spec.dims).map(|stored| self.place(stored));
        }
        if spec.is_stack() && self.checkpoint.has(&name) {
            let own = self.checkpoint.take_from_stack(&name, &spec.stored_shape(), copy)?;
            return self.pack(&name, Stored::Floats(spec.reordered(own)));
        }
        if spec.is_stack() && self.checkpoint.has(&spec.mxfp4_names()[0]) {
            return Stored::take_mxfp4(&mut self.checkpoint, spec, copy).map(|stored| self.place(stored));
        }
        let names = if spec.is_stack() { spec.expert_tensor_names(copy) } else { vec![name] };
        // Made-up weights come fused, as published ones do.
        let names = if self.options.random_weights { &names[..1] } else { &names };
        let dims = [outputs / names.len(), inputs];
        let mut stored = self.take(&names[0], dims)?;
        for name in &names[1..] {
            let joined = stored.stack(self.take(name, dims)?);
            stored = joined.ok_or_else(|| self.checkpoint.mismatch(name, "cannot be joined to its gate"))?;
        }
        self.pack(&names[0], stored)
    }
}
