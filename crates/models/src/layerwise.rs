//! A forward pass on the CPU that holds one decoder layer at a time, over matrices of the caller's.

use std::collections::BTreeMap;
use std::path::Path;

use burn::tensor::{DType, Tensor, TensorData};
use kernels::{Cpu, indices};
use lora::LayerKind;

use crate::checkpoint::Checkpoint;
use crate::layers::{DecoderLayer, LayerEmbeddings, Links, Pass, Stream, scaled};
use crate::loader::Loader;
use crate::{Error, LoadOptions, Matrices, ModelConfig, Quantization, Tokens};

/// A batch on its way through a model that is never loaded whole. Norms and biases come from the
/// checkpoint, and every matrix from the caller, who can thus try out other weights.
pub struct Layerwise<'a> {
    config: ModelConfig,
    checkpoint: Checkpoint,
    tokens: &'a Tokens,
    stream: Stream<Cpu>,
    links: Links<Cpu>,
    layers_done: usize,
}

impl<'a> Layerwise<'a> {
    /// Starts `tokens` through the model in `folder`, from their `[tokens, hidden]` embeddings in f32.
    pub fn new(folder: &Path, tokens: &'a Tokens, embedded: Tensor<Cpu, 2>) -> Result<Self, Error> {
        let (config, checkpoint) = (ModelConfig::load(folder)?, Checkpoint::open(folder)?);
        let stream = Stream::new(scaled(embedded, config.embedding_scale));
        Ok(Self { config, checkpoint, tokens, stream, links: Links::default(), layers_done: 0 })
    }

    /// Uses `vectors` in place of the checkpoint's norms and biases of the same names.
    pub fn replace_vectors(&mut self, vectors: BTreeMap<String, TensorData>) {
        self.checkpoint.replacements = vectors;
    }

    /// Makes the layers' own inputs, if they have any. In `matrices`, their table is only each token's row in turn.
    pub fn embed_for_layers(mut self, matrices: Matrices<Cpu>) -> Result<Self, Error> {
        let Some(config) = &self.config.layer_embeddings else { return Ok(self) };
        let (options, device, on_progress) = (options(), Default::default(), &mut |_, _| {});
        let mut loader = Loader::new(self.checkpoint, &options, &device, on_progress);
        loader.given = matrices;
        let pass = Pass::frozen(self.tokens.spans.clone(), Vec::new(), [Default::default()].into());
        let rows: Vec<u32> = (0..self.tokens.count() as u32).collect();
        LayerEmbeddings::load(&mut loader, config)?.forward(&rows, self.stream.clone(), &pass);
        (self.links, self.checkpoint) = (pass.links, loader.checkpoint);
        Ok(self)
    }

    /// Takes the next layer. `on_input` gets the input of each group of linear modules, with their names.
    pub fn layer(
        mut self,
        matrices: Matrices<Cpu>,
        on_input: &dyn Fn(&[&str], Tensor<Cpu, 2>),
    ) -> Result<Self, Error> {
        let (options, device, on_progress) = (options(), Default::default(), &mut |_, _| {});
        let mut loader = Loader::new(self.checkpoint, &options, &device, on_progress);
        loader.given = matrices;
        let layer = DecoderLayer::load(&mut loader, &self.config.decoder[self.layers_done])?;
        let Loader { checkpoint, linears, rotary, .. } = loader;

        let observe = |layers: std::ops::Range<usize>, input| {
            let layers = &linears[layers];
            if layers[0].kind == LayerKind::Module {
                on_input(&layers.iter().map(|layer| layer.name.as_str()).collect::<Vec<_>>(), input);
            }
        };
        let derived = linears.iter().map(|_| Default::default()).collect();
        let rotary = rotary.at(&self.tokens.spans, &device);
        let mut pass = Pass::frozen(self.tokens.spans.clone(), rotary, derived);
        pass.on_input = Some(&observe);
        pass.links = self.links.clone();
        let mixed = layer.mixer_forward(self.stream, &pass).0;
        (self.stream, self.checkpoint) = (layer.mlp_forward(mixed, &pass).0, checkpoint);
        self.layers_done += 1;
        Ok(self)
    }

    /// After the last layer: the normed state of each row that predicts something.
    pub fn finish(self) -> Result<Tensor<Cpu, 2>, Error> {
        assert_eq!(self.layers_done, self.config.layers, "the layers that the batch has been through");
        let (options, device, on_progress) = (options(), Default::default(), &mut |_, _| {});
        let mut loader = Loader::<Cpu>::new(self.checkpoint, &options, &device, on_progress);
        let norm = loader.last_norm(&self.config)?;
        let [_, hidden] = self.stream.select(&indices(&self.tokens.rows, &device)).normalise(&norm);
        Ok(hidden)
    }
}

fn options() -> LoadOptions {
    LoadOptions::new(Quantization::None, DType::F32)
}
