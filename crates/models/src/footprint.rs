//! What a model holds in memory, counted from its config alone.

use lora::{LayerKind, LinearShape};

use crate::ModelConfig;
use crate::description::{FeedForwardConfig, MatrixSpec, MixerConfig, MlpConfig, ResidualConfig};

/// What a model needs in memory and in arithmetic, as counts of values. Multiply each by its type's size.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Footprint {
    /// The linear layers that `all-linear` adapts.
    pub linears: Vec<LinearShape>,
    /// The weights that quantisation packs: those layers', and routed experts'.
    pub packable: usize,
    /// The embedding, the head and the routers.
    pub dense: usize,
    /// The part of that which can stay in host memory: the embedding, unless it is the head too.
    pub offloadable: usize,
    /// The `[outputs, inputs]` of every product that a token goes through, the head aside. Layers that
    /// share an input make one.
    pub products: Vec<[usize; 2]>,
    /// The widths of all query heads, in all layers that attend.
    pub query_width: usize,
    /// For each layer, the activations that a token leaves for the backward pass.
    pub kept: Vec<usize>,
    /// The most of those that belong to a layer's MLP or mixture.
    pub mlp_kept: usize,
    /// The most gradient values that a token has at one time in a layer's backward pass.
    pub passing: usize,
    /// The keys and values that a token leaves in a cache.
    pub cached: usize,
}

/// The `[outputs, inputs]` of layers that share an input.
fn product(layers: &[MatrixSpec]) -> [usize; 2] {
    [layers.iter().map(|layer| layer.dims[0]).sum(), layers[0].dims[1]]
}

impl Footprint {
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
                self.cached += 2 * heads.key_width();
                self.query_width += queries;
                heads.width() * (1 + usize::from(attention.norms.is_some()))
                    + queries * (1 + 2 * usize::from(attention.is_gated))
            }
            MixerConfig::Delta(delta) => delta.heads.width() + delta.heads.value_width(),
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
        active * (3 * width + 2 * hidden) + shared
    }
}

impl ModelConfig {
    /// What the model holds. Norms and biases are too small to count.
    pub fn footprint(&self) -> Footprint {
        let size = |matrix: &MatrixSpec| matrix.copies() * matrix.dims[0] * matrix.dims[1];
        let offloadable = if self.tied_head { 0 } else { size(&self.embedding) };
        let mut footprint =
            Footprint { dense: size(&self.head) + offloadable, offloadable, ..Footprint::default() };
        for matrix in self.matrices() {
            *if matrix.is_packable() { &mut footprint.packable } else { &mut footprint.dense } +=
                size(matrix);
            footprint.linears.extend((matrix.kind == LayerKind::Module).then(|| matrix.linear_shape()));
        }
        // Each half also keeps the stream, and as much again for each of its norms.
        let stream = |residual: &ResidualConfig| (1 + residual.norms().count()) * self.hidden;
        for layer in &self.decoder {
            let mixer = footprint.mixer(&layer.mixer) + stream(&layer.mixer_residual);
            let mlp = footprint.feed_forward(&layer.mlp) + stream(&layer.mlp_residual);
            footprint.kept.push(mixer + mlp);
            footprint.mlp_kept = footprint.mlp_kept.max(mlp);
        }
        footprint
    }
}
