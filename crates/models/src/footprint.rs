//! What a model holds in memory, counted without reading its weights.

use std::path::Path;

use burn::tensor::DType;
use lora::LinearShape;
use nf4_quant::Mxfp4Matrix;

use crate::checkpoint::Checkpoint;
use crate::description::packing::{INT8_BITS, NESTED_NF4_BITS, stored_bits};
use crate::description::{
    FeedForwardConfig, KeysAndValues, MatrixSpec, MixerConfig, MlpConfig, ResidualConfig,
};
use crate::{ModelConfig, Quantization};

const MOST_EXPERTS_LOOKED_AT: usize = 512;

/// The bits of each weight in one of a matrix's copies, unless they are floats.
type PackedBits<'a> = &'a dyn Fn(&MatrixSpec, usize) -> Option<f64>;

/// What a model needs in memory and in arithmetic, as counts of values. Multiply each by its type's size.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Footprint {
    /// The layers that an adapter can change, as the loaded model lists them.
    pub linears: Vec<LinearShape>,
    /// The weights that quantisation packs: linear modules', and routed experts'.
    pub packable: usize,
    /// The bytes of those that the checkpoint has packed already.
    pub packed_bytes: usize,
    /// The embedding, the head and the routers, and all that a quantised checkpoint has left as floats.
    pub dense: usize,
    /// The part of that which can stay in host memory: the embedding, unless it is the head too.
    pub offloadable: usize,
    /// The table of per-layer embeddings, which always stays there, and is no part of `dense`.
    pub on_host: usize,
    /// The `[outputs, inputs]` of every product that a token goes through, the head aside. Layers that
    /// share an input make one.
    pub products: Vec<[usize; 2]>,
    /// The widths of all query heads, in all layers that attend.
    pub query_width: usize,
    /// For each layer, the activations that a token leaves for the backward pass.
    pub kept: Vec<usize>,
    /// The most of those that belong to a layer's MLP or mixture.
    pub mlp_kept: usize,
    /// What a token keeps for the whole pass besides, even if every layer is computed again.
    pub lasting: usize,
    /// The most gradient values that a token has at one time in a layer's backward pass.
    pub passing: usize,
    /// What a token needs while a GPU takes the delta rule backward, if the model has it.
    pub delta_work: Option<DeltaWork>,
    /// The keys and values that a token leaves in a cache.
    pub cached: usize,
}

/// A token's working memory in the delta rule's backward pass on a GPU.
#[derive(Debug, Clone, Copy)]
#[non_exhaustive]
pub struct DeltaWork {
    /// The gradients of the layer's input and output, as values.
    pub gradients: usize,
    /// The bytes besides, on tensor cores, if those kernels take the model's heads.
    pub chunked_bytes: Option<usize>,
    /// The same, a token at a time in f32.
    pub looped_bytes: usize,
}

/// The `[outputs, inputs]` of layers that share an input.
fn product(layers: &[MatrixSpec]) -> [usize; 2] {
    [layers.iter().map(|layer| layer.dims[0]).sum(), layers[0].dims[1]]
}

impl Footprint {
    /// The memory of all the weights, once they are loaded.
    pub fn weight_bytes(&self, quantization: Quantization, dtype: DType) -> usize {
        let bits = match quantization {
            Quantization::Nf4 => NESTED_NF4_BITS,
            Quantization::Int8 => INT8_BITS,
            Quantization::None => 8.0 * dtype.size() as f64,
        };
        (self.packable as f64 * bits / 8.0) as usize + self.packed_bytes + self.dense * dtype.size()
    }

    /// The same, where the checkpoint `has` some stacks of experts in MXFP4. The other layers are loaded from floats.
    fn with_mxfp4(mut self, model: &ModelConfig, has: impl Fn(&str) -> bool) -> Self {
        for stack in model.matrices().filter(|own| own.is_stack() && has(&own.mxfp4_names()[0])) {
            let weights = stack.copies() * stack.dims[0] * stack.dims[1];
            self.packable -= weights;
            self.packed_bytes += weights / 2 + weights / Mxfp4Matrix::BLOCK;
        }
        self
    }

    /// Each of these three returns the activations that its part keeps.
    fn mlp(&mut self, mlp: &MlpConfig) -> usize {
        let [hidden, width] = mlp.down.dims;
        self.products.extend([product(&mlp.gate_up), mlp.down.dims]);
        self.passing = self.passing.max(2 * width + 2 * hidden);
        3 * width
    }

    fn mixer(&mut self, mixer: &MixerConfig) -> usize {
        self.products.extend([product(mixer.inputs()), mixer.output().dims]);
        match mixer {
            MixerConfig::Attention(attention) => {
                let (heads, queries) = (attention.heads, attention.heads.query_width());
                self.cached += attention.cached();
                self.query_width += queries;
                let norms = usize::from(attention.norms.is_some())
                    + usize::from(attention.value_norm_epsilon.is_some());
                heads.width() * (1 + norms) + queries * (1 + 2 * usize::from(attention.is_gated))
            }
            MixerConfig::Delta(delta) => {
                let heads = delta.heads;
                let (keys, values) = (heads.keys * heads.key_size, heads.value_width());
                self.delta_work = Some(DeltaWork {
                    gradients: heads.width() + values,
                    chunked_bytes: ([heads.key_size, heads.value_size] == [128; 2])
                        .then_some(4 * keys + 16 * values),
                    looped_bytes: 24 * keys + 52 * values,
                });
                heads.width() + values
            }
            MixerConfig::Convolution(convolution) => convolution.input.dims[0] + convolution.output.dims[1],
        }
    }

    fn feed_forward(&mut self, config: &FeedForwardConfig) -> usize {
        let mixture = match config {
            FeedForwardConfig::Dense(mlp) => return self.mlp(mlp),
            FeedForwardConfig::Mixture(mixture) => mixture,
        };
        let (active, [hidden, width]) = (mixture.routing.active, mixture.experts.down.dims);
        self.products.extend([product(&mixture.experts.gate_up), [hidden, width]].repeat(active));
        self.passing = self.passing.max(active * 2 * hidden);
        let shared = mixture.shared.as_ref().map_or(0, |(expert, gate)| {
            let kept = self.mlp(expert);
            self.products.push(gate.dims);
            kept + hidden
        });
        let parallel = mixture.parallel.as_ref().map_or(0, |own| self.mlp(&own.mlp) + 5 * hidden);
        // The router keeps its logits, and their softmax in f32.
        active * (3 * width + hidden) + 3 * mixture.routing.experts + shared + parallel
    }
}

impl ModelConfig {
    /// What the model holds, if it is loaded from floats. Norms and biases are too small to count.
    pub fn footprint(&self) -> Footprint {
        self.count(None)
    }

    /// The same for its own checkpoint, which may be quantised in whole or in part. The headers of the files in
    /// `folder` tell which matrices are. Without those, the config's `quantization_config` does.
    pub fn checkpoint_footprint(&self, folder: Option<&Path>) -> Footprint {
        // Faults in the weights are left for their loader to name.
        match (folder.and_then(|folder| Checkpoint::open(folder).ok()), &self.packing) {
            (Some(checkpoint), _) if checkpoint.is_quantized() => {
                self.count(Some(&|matrix, copy| stored_bits(matrix, copy, |name| checkpoint.has(name))))
            }
            (None, Some(packing)) if packing.is_mxfp4 => self.count(None).with_mxfp4(self, |_| true),
            (None, Some(packing)) => self.count(Some(&|matrix, copy| packing.bits(matrix, copy))),
            (Some(checkpoint), _) => self.count(None).with_mxfp4(self, |name| checkpoint.has(name)),
            _ => self.count(None),
        }
    }

    fn count(&self, packed_bits: Option<PackedBits<'_>>) -> Footprint {
        let size = |matrix: &MatrixSpec| matrix.dims[0] * matrix.dims[1];
        let offloadable = if self.tied_head { 0 } else { size(&self.embedding) };
        let linears =
            self.matrices().map(MatrixSpec::linear_shape).chain(self.vectors_and_tables(self.tied_head));
        let mut footprint = Footprint { linears: linears.collect(), offloadable, ..Footprint::default() };
        for matrix in self.matrices().chain([&self.embedding]).chain((!self.tied_head).then_some(&self.head))
        {
            let Some(packed_bits) = packed_bits else {
                *if matrix.is_packable() { &mut footprint.packable } else { &mut footprint.dense } +=
                    matrix.copies() * size(matrix);
                continue;
            };
            // A config may claim millions of experts, so some of them stand for the rest.
            let stride = matrix.copies().div_ceil(MOST_EXPERTS_LOOKED_AT);
            for copy in (0..matrix.copies()).step_by(stride) {
                let weights = stride.min(matrix.copies() - copy) * size(matrix);
                match packed_bits(matrix, copy) {
                    Some(bits) => footprint.packed_bytes += (weights as f64 * bits / 8.0) as usize,
                    None => footprint.dense += weights,
                }
            }
        }
        // Each half also keeps the stream, and as much again for each of its norms.
        let stream = |residual: &ResidualConfig| (1 + residual.norms().count()) * self.hidden;
        for layer in &self.decoder {
            let mixer = footprint.mixer(&layer.mixer) + stream(&layer.mixer_residual);
            let mlp = footprint.feed_forward(&layer.mlp) + stream(&layer.mlp_residual);
            let mlp = layer.layer_input.iter().fold(mlp, |kept, own| {
                footprint.products.extend([own.gate.dims, own.output.dims]);
                kept + 3 * own.gate.dims[0] + stream(&own.residual)
            });
            footprint.kept.push(mixer + mlp);
            footprint.mlp_kept = footprint.mlp_kept.max(mlp);
        }
        if let Some(own) = &self.layer_embeddings {
            footprint.products.push(own.projection.dims);
            footprint.on_host = size(&own.table);
            // The projection and the inputs, and then their gradients.
            footprint.lasting = 4 * own.projection.dims[0];
        }
        let attending = self.decoder.iter().filter_map(|layer| layer.mixer.attention());
        let lent = attending.filter(|own| matches!(own.source, KeysAndValues::Lent { .. }));
        footprint.lasting += lent.map(|own| own.heads.width() + 2 * own.cached()).sum::<usize>();
        footprint
    }
}
