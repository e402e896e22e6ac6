//! Tensors from a checkpoint to a device, one at a time, quantised on the way.

use burn::tensor::{DType, Tensor, TensorData};
use kernels::{Norm, Part, Weight};
use lora::LinearShape;
use nf4_quant::{Nf4Backend, Nf4Matrix};

use crate::checkpoint::Checkpoint;
use crate::layers::Linear;
use crate::{Error, random};

/// How the decoder's linear layers are held. The embedding and the head are never quantised, and a
/// weight that the checkpoint has already packed stays as it is.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantization {
    /// NF4 with double quantisation.
    Nf4,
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
}

impl LoadOptions {
    /// The two choices that every model needs.
    pub fn new(quantization: Quantization, dtype: DType) -> Self {
        Self { quantization, dtype, random_weights: false }
    }

    /// Sets whether the weights are made up.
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
    /// Their memory.
    pub bytes: usize,
}

pub(crate) struct Loader<'a, B: Nf4Backend> {
    pub checkpoint: Checkpoint,
    pub options: &'a LoadOptions,
    pub device: &'a B::Device,
    pub on_progress: &'a mut dyn FnMut(usize, usize),
    /// The linear layers so far. An adapter refers to each by its index here.
    pub linears: Vec<LinearShape>,
    pub summary: WeightSummary,
}

impl<B: Nf4Backend> Loader<'_, B> {
    fn count(&mut self, parameters: usize, bytes: usize) {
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

    pub fn norm(&mut self, name: &str, width: usize, epsilon: f32) -> Result<Norm<B>, Error> {
        Ok(Norm { weight: self.vector(&format!("{name}.weight"), width)?, epsilon })
    }

    /// A weight that the checkpoint has packed, or `None` if it is stored as floats.
    pub fn prequantized(&mut self, name: &str, dims: [usize; 2]) -> Result<Option<Weight<B>>, Error> {
        let mut suffixes = Nf4Matrix::SUFFIXES.to_vec();
        suffixes.retain(|suffix| self.checkpoint.has(&format!("{name}{suffix}")));
        if suffixes.iter().all(|suffix| suffix.is_empty()) {
            return Ok(None);
        }
        let take = |suffix| Ok((suffix, self.checkpoint.take(&format!("{name}{suffix}"))?));
        let parts = suffixes.into_iter().map(take).collect::<Result<Vec<_>, Error>>()?;
        self.summary.prequantized += dims[0] * dims[1];
        self.pack(name, dims, Nf4Matrix::from_bitsandbytes(parts)).map(Some)
    }

    fn pack(
        &mut self,
        name: &str,
        dims: [usize; 2],
        matrix: Result<Nf4Matrix, nf4_quant::Error>,
    ) -> Result<Weight<B>, Error> {
        let matrix = matrix.map_err(|source| Error::Quantized {
            folder: self.checkpoint.folder().into(),
            name: name.into(),
            source,
        })?;
        if matrix.dims() != dims {
            return Err(self
                .checkpoint
                .mismatch(name, format!("has shape {:?}, not {dims:?}", matrix.dims())));
        }
        self.count(dims[0] * dims[1], matrix.bytes());
        Ok(B::nf4_weight(matrix, self.device))
    }

    fn weight(&mut self, name: &str, dims: [usize; 2]) -> Result<Weight<B>, Error> {
        if let Some(packed) = self.prequantized(name, dims)? {
            return Ok(packed);
        }
        if self.options.random_weights && self.options.quantization == Quantization::Nf4 {
            return self.pack(name, dims, Ok(Nf4Matrix::random(dims, random::BOUND, random::hash(name))));
        }
        let data = self.checkpoint.take_floats(name, &dims)?;
        // A quantised checkpoint's makers left its dense layers dense on purpose.
        if self.options.quantization == Quantization::Nf4 && !self.checkpoint.is_quantized() {
            self.pack(name, dims, B::nf4_quantize(&data, self.device))
        } else {
            Ok(Weight::Dense(self.upload(data, self.options.dtype)))
        }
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
            let name = format!("{parent}.{name}");
            let weight = self.weight(&format!("{name}.weight"), [outputs, inputs])?;
            let bias = bias.then(|| self.vector(&format!("{name}.bias"), outputs)).transpose()?;
            parts.push(Part::new(weight, bias));
            self.linears.push(LinearShape::new(name, [outputs, inputs]));
        }
        Ok(Linear::new(parts, first))
    }
}
