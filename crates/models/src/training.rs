//! The forward pass that keeps a tape, and the backward pass that plays it.

use burn::tensor::backend::Backend;
use burn::tensor::{DType, IndexingUpdateOp, Int, Tensor, TensorData};
use kernels::{Dropout, Kernels, add_into, floats, indices};
use lora::{Adapter, LayerKind};

use crate::layers::{Balance, FeedTape, MixTape, Pass, Stream};
use crate::noise::embedding_noise;
use crate::token_rows::HeadSlopes;
use crate::{Model, Tokens};

/// How one micro-batch is trained on.
#[derive(Debug, Clone, Copy, PartialEq)]
#[non_exhaustive]
pub struct TrainingPass {
    /// The run's seed. With `step` and `first_token`, it fixes the dropout masks.
    pub seed: u64,
    /// The optimiser step that the batch belongs to.
    pub step: u64,
    /// The tokens of that step that came before this batch.
    pub first_token: usize,
    /// Whether the adapter's dropout applies.
    pub dropout: bool,
    /// This many layers, from the first on, keep only their inputs, and compute the rest again in the
    /// backward pass. It may exceed the model's layers.
    pub recomputed_layers: usize,
    /// Whether those inputs wait in host memory.
    pub offload_inputs: bool,
    /// What the logits are divided by.
    pub temperature: f32,
    /// NEFTune's alpha: how much noise the embeddings get. It is seeded as dropout is.
    pub noise_alpha: f32,
}

impl TrainingPass {
    /// The first batch of a step, with dropout and without recomputation.
    pub fn new(seed: u64, step: u64) -> Self {
        Self {
            seed,
            step,
            first_token: 0,
            dropout: true,
            recomputed_layers: 0,
            offload_inputs: false,
            temperature: 1.0,
            noise_alpha: 0.0,
        }
    }

    pub(crate) fn mask<A: Backend>(&self, adapter: &Adapter<A>, layer: usize) -> Option<Dropout> {
        let mask = adapter.dropout(layer, self.seed, self.step).filter(|_| self.dropout)?;
        Some(mask.from_row(self.first_token))
    }
}

/// What [`Model::backward`] needs from [`Model::forward`].
pub struct Tape<'a, B: Kernels> {
    pass: Pass<'a, B>,
    /// From the lowest layer that has anything to train, or has something below it.
    layers: Vec<Kept<B>>,
    /// The stream before the last norm, at the rows that predict something.
    last: Tensor<B, 2>,
    rows: Tensor<B, 1, Int>,
    /// Whether the last MLP saw only those rows.
    is_last_mlp_narrow: bool,
    slopes: Tensor<B, 2>,
    ids: Vec<u32>,
    head_rows: Option<HeadSlopes<B>>,
    balance: Option<Balance>,
}

impl<B: Kernels> Tape<'_, B> {
    /// Adds `weight` times the routers' auxiliary loss to what [`Model::backward`] differentiates, and
    /// returns that loss, unweighted. Only a mixture of experts has one.
    pub fn add_router_loss(&mut self, weight: f64) -> Option<f64> {
        let balance = self.balance.as_mut()?;
        balance.weight += weight;
        Some(balance.loss())
    }
}

enum Kept<B: Kernels> {
    All(Box<(MixTape<B>, FeedTape<B>)>),
    Input(Tensor<B, 2>),
    HostInput(TensorData),
}

impl<B: Kernels> Model<B> {
    /// The layers that no gradient needs to go through, because nothing in or below them is trained.
    fn untrained_layers(&self, adapter: &Adapter<B>) -> usize {
        if adapter.token_rows(&LayerKind::Embedding).is_some() {
            return 0;
        }
        let lowest = (0..self.linear_layers().len()).find(|layer| adapter.low_rank(*layer).is_some());
        let started = self.layers.partition_point(|layer| lowest.is_none_or(|at| layer.first_linear <= at));
        started - 1
    }

    /// The f32 log-probability of each of the batch's targets, and a tape for their gradient.
    pub fn forward<'a>(
        &self,
        tokens: &Tokens,
        adapter: &'a Adapter<B>,
        training: TrainingPass,
    ) -> (Tensor<B, 1>, Tape<'a, B>) {
        let pass = self.pass(tokens, Some(adapter), Some(training));
        let (mut stream, mut layers) = (self.embed(tokens, Some(adapter)), Vec::new());
        if training.noise_alpha > 0.0 {
            let width = self.config.hidden;
            let noise = embedding_noise(&tokens.spans, width, &training);
            stream = stream.with_noise(floats(noise, [tokens.count(), width], self.dtype(), &self.device()));
        }
        let mut balance = self.config.mixture().map(|mixture| Balance::new(&tokens.spans, mixture.experts));
        let (rows, untrained) = (indices(&tokens.rows, &self.device()), self.untrained_layers(adapter));
        // The last layer's tape is needed at once, so dropping it saves nothing unless its MLP is then cut up.
        let last = self.layers.len() - 1;
        let recomputed = training.recomputed_layers.min(last + usize::from(tokens.count() > pass.chunk_rows));
        // Dropout's masks and the routers' loss go by a token's place in the whole batch.
        let has_dropout = training.dropout && adapter.config().dropout > 0.0;
        let is_last_mlp_narrow = recomputed <= last && !has_dropout && balance.is_none();

        for (index, layer) in self.layers.iter().enumerate() {
            let (mixed, mix_tape) = layer.mix(stream, &pass);
            if index < recomputed.max(untrained) {
                let input = { mix_tape }.input;
                layers.extend((index >= untrained).then(|| match training.offload_inputs {
                    true => Kept::HostInput(input.into_data()),
                    false => Kept::Input(input),
                }));
                stream = layer.feed_and_forget(mixed, &pass, balance.as_mut());
                continue;
            }
            let mixed = if index == last && is_last_mlp_narrow { mixed.select(&rows) } else { mixed };
            let (fed, feed_tape) = layer.feed(mixed, &pass);
            balance.iter_mut().zip(feed_tape.routing()).for_each(|(balance, routing)| balance.add(routing));
            layers.push(Kept::All(Box::new((mix_tape, feed_tape))));
            stream = fed;
        }
        let stream = if is_last_mlp_narrow { stream } else { stream.select(&rows) };
        let [last, hidden] = stream.normalise(&self.norm);
        let (trained, temperature) = (self.trained(Some(adapter), LayerKind::Head), training.temperature);
        let head = self.head_for(trained.as_ref());
        let found = B::log_probs(hidden.clone(), &head, self.token_ids(&tokens.targets), temperature, true);
        let slopes = found.slopes.expect("slopes were asked for");
        let head_rows = trained.map(|rows| {
            rows.head_slopes(&head, hidden, (&tokens.targets, found.values.clone()), temperature)
        });
        let ids = tokens.ids.clone();
        (found.values, Tape { pass, layers, last, rows, is_last_mlp_narrow, slopes, ids, head_rows, balance })
    }

    /// Adds the adapter's gradient to `gradients`, which is as long as its buffer. `d_log_probs` is
    /// the loss's f32 gradient for each log-probability.
    pub fn backward(&self, tape: Tape<'_, B>, d_log_probs: Tensor<B, 1>, gradients: &mut Tensor<B, 1>) {
        let Tape { pass, layers, last, rows, is_last_mlp_narrow, slopes, ids, head_rows, balance } = tape;
        let (d_log_probs, embedding) =
            (d_log_probs.unsqueeze_dim(1), self.trained(pass.adapter, LayerKind::Embedding));
        if let Some(rows) = head_rows {
            add_into(gradients, rows.place.clone(), rows.backward(d_log_probs.clone()));
        }
        let d_hidden = (slopes * d_log_probs).cast(self.dtype());
        let d_last = B::rms_norm_backward(last, &self.norm, d_hidden, None);
        let (device, dtype, balance) = (self.device(), self.dtype(), balance.as_ref());
        let spread = |d_rows: Tensor<B, 2>| {
            let zeros = Tensor::zeros([pass.spans.tokens(), self.config.hidden], (&device, DType::F32));
            zeros.select_assign(0, rows.clone(), d_rows.cast(DType::F32), IndexingUpdateOp::Add).cast(dtype)
        };
        let (mut d_stream, mut is_narrow) =
            if is_last_mlp_narrow { (d_last, true) } else { (spread(d_last), false) };

        for (layer, (height, kept)) in self.layers.iter().rev().zip(layers.into_iter().enumerate().rev()) {
            let again = |input, d_stream, gradients: &mut _| {
                let (mixed, tape) = layer.mix(Stream::new(input), &pass);
                (tape, layer.feed_again_backward((mixed, &pass), d_stream, gradients, balance))
            };
            let (tape, d_mixed) = match kept {
                Kept::All(tapes) => (tapes.0, layer.feed_backward(tapes.1, d_stream, gradients, balance)),
                Kept::Input(input) => again(input, d_stream, gradients),
                Kept::HostInput(input) => {
                    again(Tensor::from_data(input, (&device, dtype)), d_stream, gradients)
                }
            };
            let d_mixed = if std::mem::take(&mut is_narrow) { spread(d_mixed) } else { d_mixed };
            match layer.mix_backward(tape, d_mixed, gradients, height > 0 || embedding.is_some()) {
                Some(d_input) => d_stream = d_input,
                None => return,
            }
        }
        if let Some(rows) = embedding {
            rows.embed_backward(&ids, d_stream, gradients);
        }
    }
}
