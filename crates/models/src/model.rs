//! The whole model: loading it, and its forward pass.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use burn::tensor::{DType, Int, Tensor};
use kernels::ops::Ops;
use kernels::{Kernels, Norm, Weight, indices};
use lora::{Adapter, LayerKind, LinearShape};
use nf4_quant::Nf4Backend;

use crate::checkpoint::Checkpoint;
use crate::embedding::Embedding;
use crate::layers::{
    DecoderLayer, Derived, LayerEmbeddings, LayerEmbeddingsTape, Pass, PassNorm, Stream, scaled,
    with_gradient,
};
use crate::loader::Loader;
use crate::rotary::RotaryTables;
use crate::stored::Stored;
use crate::{Error, LoadOptions, ModelConfig, Sharding, Tokens, TrainingPass, WeightSummary};

/// A frozen causal language model on one device.
#[derive(Debug)]
pub struct Model<B: Kernels> {
    pub(crate) config: ModelConfig,
    pub(crate) embedding: Embedding<B>,
    layer_embeddings: Option<LayerEmbeddings<B>>,
    pub(crate) layers: Vec<DecoderLayer<B>>,
    pub(crate) norm: Norm<B>,
    pub(crate) head: Weight<B>,
    pub(crate) folder: PathBuf,
    linears: Vec<LinearShape>,
    /// The weight of each of `linears`.
    pub(crate) frozen: Vec<Weight<B>>,
    summary: WeightSummary,
    pub(crate) options: LoadOptions,
    rotary: RotaryTables<B>,
}

impl<B: Nf4Backend> Model<B> {
    /// Loads the model in `folder`. `on_progress` gets the tensors done so far, and their total.
    pub fn load(
        folder: &Path,
        options: &LoadOptions,
        device: &B::Device,
        mut on_progress: impl FnMut(usize, usize),
    ) -> Result<Self, Error> {
        Self::load_as(ModelConfig::load(folder)?, folder, options, device, None, &mut on_progress)
    }

    /// The same, with the layers' NF4 matrices left to `sharding`. Such a model must recompute all its layers in
    /// training, since a layer that keeps its activations keeps its weights too.
    pub fn load_sharded(
        folder: &Path,
        options: &LoadOptions,
        device: &B::Device,
        sharding: &mut dyn Sharding<B>,
        mut on_progress: impl FnMut(usize, usize),
    ) -> Result<Self, Error> {
        Self::load_as(ModelConfig::load(folder)?, folder, options, device, Some(sharding), &mut on_progress)
    }

    /// Loads the weights in `folder` as the model that `config` describes.
    pub(crate) fn load_as(
        config: ModelConfig,
        folder: &Path,
        options: &LoadOptions,
        device: &B::Device,
        sharding: Option<&mut dyn Sharding<B>>,
        on_progress: &mut dyn FnMut(usize, usize),
    ) -> Result<Self, Error> {
        let checkpoint =
            if options.random_weights { Checkpoint::random(folder) } else { Checkpoint::open(folder)? };
        let mut loader = Loader::new(checkpoint, options, device, on_progress);
        loader.makes_up_mxfp4 = options.random_weights && config.has_mxfp4();
        let config = if options.dtype == DType::F16 { config.within_f16() } else { config };
        let (embedding, own_head) = load_ends(&mut loader, &config)?;
        let layer_embeddings =
            config.layer_embeddings.as_ref().map(|own| LayerEmbeddings::load(&mut loader, own));
        let layer_embeddings = layer_embeddings.transpose()?;
        loader.sharding = sharding.map(|sharding| sharding as _);
        let load_layer = |layer| {
            let loaded = DecoderLayer::load(&mut loader, layer);
            loader.sharding.iter_mut().for_each(|sharding| sharding.end_layer());
            loaded
        };
        let layers = config.decoder.iter().map(load_layer).collect::<Result<_, _>>()?;
        let norm = loader.last_norm(&config)?;
        loader.checkpoint.finish(&config)?;

        let (table, is_tied) = (embedding.as_weight(), config.tied_head && own_head.is_none());
        let head = own_head.unwrap_or(table.clone());
        let Loader { mut linears, mut frozen, vectors, summary, rotary, .. } = loader;
        for layer in config.vectors_and_tables(is_tied) {
            frozen.push(match layer.kind {
                LayerKind::Vector => Weight::Dense(vectors[&layer.name].clone().unsqueeze()),
                LayerKind::Embedding => table.clone(),
                _ => head.clone(),
            });
            linears.push(layer);
        }
        Ok(Self {
            config,
            embedding,
            layer_embeddings,
            layers,
            norm,
            head,
            folder: folder.into(),
            linears,
            frozen,
            summary,
            options: options.clone(),
            rotary,
        })
    }
}

/// The embedding, and the head unless it is the same.
fn load_ends<B: Nf4Backend>(
    loader: &mut Loader<'_, B>,
    config: &ModelConfig,
) -> Result<(Embedding<B>, Option<Weight<B>>), Error> {
    let head_name = config.head.tensor_name();
    let embedding = loader.checkpoint.take_floats(&config.embedding.tensor_name(), &config.embedding.dims)?;
    // As in transformers, a stored head that differs from the embedding wins over the config's tie.
    let head = (!config.tied_head || loader.checkpoint.has(&head_name))
        .then(|| Stored::take(&mut loader.checkpoint, &head_name, config.head.dims));
    let head = head.transpose()?.filter(|head| !matches!(head, Stored::Floats(head) if *head == embedding));
    let head = head.map(|head| loader.place(head));
    // A table that is the head too must be on the device.
    if loader.options.offload_embedding && head.is_some() {
        return Ok((loader.keep_on_host(embedding), head));
    }
    Ok((Embedding::Device(loader.upload(embedding, loader.options.dtype)), head))
}

impl<B: Kernels> Model<B> {
    /// Its description.
    pub fn config(&self) -> &ModelConfig {
        &self.config
    }

    /// The layers that an adapter can target, with the embedding and the head last.
    pub fn linear_layers(&self) -> &[LinearShape] {
        &self.linears
    }

    /// What its weights amount to.
    pub fn weights(&self) -> WeightSummary {
        self.summary
    }

    /// Where it is.
    pub fn device(&self) -> B::Device {
        self.norm.weight.device()
    }

    /// Drops what passes have left on the device for later ones. After a GPU's fault, that could hold anything.
    pub fn forget_tables(&self) {
        self.rotary.forget();
    }

    /// The type of its activations.
    pub fn dtype(&self) -> DType {
        self.options.dtype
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
        let (hidden, is_tracked) = (self.hidden(tokens, &pass), A::ad_enabled(&self.device()));
        let (found, tape) =
            self.head_log_probs(A::plain(hidden.clone()), (tokens, &pass), temperature, is_tracked);
        let Some(tape) = tape else { return A::constant(found.values) };
        let own = tape.clone();
        let values = A::record([hidden], found.values.unsqueeze_dim(1), move |d_values| {
            [own.hidden_gradient(d_values)]
        });
        with_gradient(values, adapter, move |d_values, all| tape.add_gradients(d_values, all)).squeeze_dim(1)
    }

    /// The same log-probabilities, and beside them that of each row's likeliest token.
    pub fn predict(
        &self,
        tokens: &Tokens,
        adapter: Option<&Adapter<B>>,
        temperature: f32,
    ) -> [Tensor<B, 1>; 2] {
        let pass = self.pass(tokens, adapter, None);
        let (found, _) = self.head_log_probs(self.hidden(tokens, &pass), (tokens, &pass), temperature, false);
        [found.values, found.best]
    }

    /// The normed last state of each row that predicts something.
    pub(crate) fn hidden<A: Ops<Plain = B, Device = B::Device>>(
        &self,
        tokens: &Tokens,
        pass: &Pass<'_, A>,
    ) -> Tensor<A, 2> {
        let mix = |index: usize, stream| self.layers[index].mixer_forward(stream, pass).0;
        let embedded = self.embed(tokens, pass.adapter);
        self.embed_for_layers(tokens, &embedded, pass);
        self.hidden_at(&tokens.rows, embedded, pass, mix)
    }

    /// Takes `stream` through all layers, whose first halves `mix` does, and returns the normed `rows`.
    pub(crate) fn hidden_at<A: Ops<Plain = B, Device = B::Device>>(
        &self,
        rows: &[u32],
        mut stream: Stream<A>,
        pass: &Pass<'_, A>,
        mut mix: impl FnMut(usize, Stream<A>) -> Stream<A>,
    ) -> Tensor<A, 2> {
        let mut wanted = (!rows.iter().copied().eq(0..pass.spans.tokens() as u32)).then_some(rows);
        let mut narrow = |stream: Stream<A>| match wanted.take() {
            Some(rows) => stream.select(&indices(rows, &self.device())),
            None => stream,
        };
        for (index, layer) in self.layers.iter().enumerate() {
            stream = mix(index, stream);
            // Nothing reads the other rows after the last mixer.
            if index + 1 == self.layers.len() && self.layer_embeddings.is_none() {
                stream = narrow(stream);
            }
            stream = layer.mlp_without_tape(stream, pass, None);
        }
        let [_, hidden] = self.last_norm(pass).forward(narrow(stream), pass);
        hidden
    }

    pub(crate) fn last_norm<A: Ops<Plain = B>>(&self, pass: &Pass<'_, A>) -> PassNorm<B> {
        PassNorm::new(&self.norm, &self.config.norm, self.config.logit_scale, pass)
    }

    pub(crate) fn nothing_derived(&self) -> Derived<B> {
        self.linears.iter().map(|_| Default::default()).collect()
    }

    /// A GPU would read past the table without a word, so this is checked on the host.
    pub(crate) fn checked<'a, A: Ops>(&self, ids: &'a [u32], adapter: Option<&Adapter<A>>) -> &'a [u32] {
        assert!(!ids.is_empty(), "the batch asks for nothing");
        assert!(
            ids.iter().all(|id| (*id as usize) < self.vocabulary(adapter)),
            "a token is outside the vocabulary"
        );
        ids
    }

    pub(crate) fn token_ids(&self, ids: &[u32]) -> Tensor<B, 1, Int> {
        indices(self.checked::<B>(ids, None), &self.device())
    }

    pub(crate) fn embed<A: Ops<Plain = B>>(
        &self,
        tokens: &Tokens,
        adapter: Option<&Adapter<A>>,
    ) -> Stream<A> {
        let (ids, dtype) = (self.checked(&tokens.ids, adapter), self.dtype());
        let embedded = match self.adapted_embedding(adapter) {
            Some(table) => {
                let embedded = A::constant(table.embed(&self.embedding, ids, dtype));
                let (ids, padding) = (ids.to_vec(), self.config.padding_token);
                with_gradient(embedded, adapter, move |d_own, all| {
                    table.embed_backward((&ids, padding), d_own, all)
                })
            }
            None => A::constant(self.embedding.look_up(ids, dtype)),
        };
        Stream::new(scaled(embedded, self.config.embedding_scale))
    }

    /// Leaves each layer's own input in `pass`, if the layers have any.
    pub(crate) fn embed_for_layers<A: Ops<Plain = B>>(
        &self,
        tokens: &Tokens,
        embedded: &Stream<A>,
        pass: &Pass<'_, A>,
    ) -> Option<LayerEmbeddingsTape<B>> {
        Some(self.layer_embeddings.as_ref()?.forward(&tokens.ids, embedded.clone(), pass))
    }

    pub(crate) fn pass<'a, A: Ops<Plain = B>>(
        &self,
        tokens: &Tokens,
        adapter: Option<&'a Adapter<A>>,
        training: Option<TrainingPass>,
    ) -> Pass<'a, A> {
        let rotary = self.rotary.at(&tokens.spans, &self.device());
        Pass {
            adapter,
            training,
            chunk_rows: self.options.mlp_chunk_tokens.map_or(usize::MAX, NonZeroUsize::get),
            ..Pass::frozen(tokens.spans.clone(), rotary, self.nothing_derived())
        }
    }
}
