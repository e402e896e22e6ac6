//! The whole model: loading it, and its forward pass.

use std::path::Path;
use std::sync::{Mutex, PoisonError};

use burn::tensor::{DType, Int, Tensor};
use kernels::ops::{self, Ops};
use kernels::{Kernels, Norm, Rotary, Weight, indices};
use lora::{Adapter, LinearShape};
use nf4_quant::Nf4Backend;

use crate::checkpoint::Checkpoint;
use crate::layers::{DecoderLayer, Pass, Stream};
use crate::loader::Loader;
use crate::{Error, LoadOptions, ModelConfig, Tokens, TrainingPass, WeightSummary};

/// A frozen causal language model on one device.
#[derive(Debug)]
pub struct Model<B: Kernels> {
    pub(crate) config: ModelConfig,
    pub(crate) embedding: Tensor<B, 2>,
    pub(crate) layers: Vec<DecoderLayer<B>>,
    pub(crate) norm: Norm<B>,
    pub(crate) head: Weight<B>,
    linears: Vec<LinearShape>,
    summary: WeightSummary,
    /// The rotary embedding of every position so far, which grows when a batch goes beyond it.
    positions: Mutex<Option<Rotary<B>>>,
}

impl<B: Nf4Backend> Model<B> {
    /// Loads the model in `folder`. `on_progress` gets the tensors done so far, and their total.
    pub fn load(
        folder: &Path,
        options: &LoadOptions,
        device: &B::Device,
        mut on_progress: impl FnMut(usize, usize),
    ) -> Result<Self, Error> {
        let config = ModelConfig::load(folder)?;
        let checkpoint =
            if options.random_weights { Checkpoint::random(folder) } else { Checkpoint::open(folder)? };
        let on_progress = &mut on_progress;
        let mut loader = Loader {
            checkpoint,
            options,
            device,
            on_progress,
            linears: Vec::new(),
            summary: WeightSummary::default(),
        };
        let (embedding, head) = load_ends(&mut loader, &config)?;
        let load_layer = |index| DecoderLayer::load(&mut loader, &format!("model.layers.{index}"), &config);
        let layers = (0..config.layers).map(load_layer).collect::<Result<_, _>>()?;
        let norm = loader.norm("model.norm", config.hidden, config.epsilon)?;
        // Old checkpoints store the rotary frequencies, which follow from the config.
        loader.checkpoint.finish(|name| name.ends_with(".rotary_emb.inv_freq"))?;
        Ok(Self {
            config,
            embedding,
            layers,
            norm,
            head,
            linears: loader.linears,
            summary: loader.summary,
            positions: Mutex::default(),
        })
    }
}

/// The embedding and the head, which share their memory if they are tied.
fn load_ends<B: Nf4Backend>(
    loader: &mut Loader<'_, B>,
    config: &ModelConfig,
) -> Result<(Tensor<B, 2>, Weight<B>), Error> {
    const HEAD: &str = "lm_head.weight";
    let (dims, dtype) = ([config.vocabulary, config.hidden], loader.options.dtype);
    let embedding = loader.checkpoint.take_floats("model.embed_tokens.weight", &dims)?;
    let mut head = loader.prequantized(HEAD, dims)?;
    // As in transformers, a stored head that differs from the embedding wins over the config's tie.
    if head.is_none() && (!config.tied_head || loader.checkpoint.has(HEAD)) {
        let stored = loader.checkpoint.take_floats(HEAD, &dims)?;
        if stored != embedding {
            head = Some(Weight::Dense(loader.upload(stored, dtype)));
        }
    }
    let embedding = loader.upload(embedding, dtype);
    Ok((embedding.clone(), head.unwrap_or(Weight::Dense(embedding))))
}

impl<B: Kernels> Model<B> {
    /// Its shape.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// The layers that an adapter can target, to give to [`Adapter::new`] or [`Adapter::load`].
    pub fn linear_layers(&self) -> &[LinearShape] {
        &self.linears
    }

    /// What its weights amount to.
    pub fn weights(&self) -> WeightSummary {
        self.summary
    }

    /// Where it is.
    pub fn device(&self) -> B::Device {
        self.embedding.device()
    }

    /// The type of its activations.
    pub fn dtype(&self) -> DType {
        self.embedding.dtype()
    }

    /// The f32 log-probability of each of the batch's targets at `temperature`, without dropout.
    ///
    /// `A` is the model's backend, or `Autodiff` over it.
    pub fn log_probs<A: Ops<Plain = B, Device = B::Device>>(
        &self,
        tokens: &Tokens,
        adapter: Option<&Adapter<A>>,
        temperature: f32,
    ) -> Tensor<A, 1> {
        let pass = self.pass(tokens, adapter, None);
        let stream =
            self.layers.iter().fold(self.embed(tokens), |stream, layer| layer.forward(stream, &pass).0);
        let [_, hidden] = stream.normalise(&self.norm);
        let hidden = hidden.select(0, indices(&tokens.rows, &self.device()));
        ops::log_probs(hidden, &self.head, self.token_ids(&tokens.targets), temperature)
    }

    /// A GPU would read past the table without a word, so this is checked on the host.
    pub(crate) fn token_ids(&self, ids: &[u32]) -> Tensor<B, 1, Int> {
        assert!(!ids.is_empty(), "the batch asks for nothing");
        assert!(
            ids.iter().all(|id| (*id as usize) < self.config.vocabulary),
            "a token is outside the vocabulary"
        );
        indices(ids, &self.device())
    }

    pub(crate) fn embed<A: Ops<Plain = B>>(&self, tokens: &Tokens) -> Stream<A> {
        Stream::new(A::constant(self.embedding.clone().select(0, self.token_ids(&tokens.ids))))
    }

    fn rotary(&self, positions: &[u32]) -> Rotary<B> {
        let needed = positions.iter().max().map_or(0, |last| last + 1);
        let mut known = self.positions.lock().unwrap_or_else(PoisonError::into_inner);
        known.take_if(|known| known.rows() < needed as usize);
        let make = || {
            let all: Vec<u32> = (0..needed.next_power_of_two().max(256)).collect();
            Rotary::new(&all, &self.config.attention.frequencies, &self.device())
        };
        known.get_or_insert_with(make).at(positions)
    }

    pub(crate) fn pass<'a, A: Ops<Plain = B>>(
        &self,
        tokens: &Tokens,
        adapter: Option<&'a Adapter<A>>,
        training: Option<TrainingPass>,
    ) -> Pass<'a, A> {
        let rotary = self.rotary(&tokens.spans.positions());
        Pass { adapter, training, spans: tokens.spans.clone(), rotary }
    }
}
