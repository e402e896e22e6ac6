//! The forward pass that keeps a tape, and the backward pass that reads it.

use burn::tensor::{DType, IndexingUpdateOp, Int, Tensor};
use kernels::{Balance, Kernels, Offloaded, Scalar, floats, indices};
use lora::{Adapter, LayerKind};

use crate::head::HeadTape;
use crate::layers::{FeedForwardTape, LayerEmbeddingsTape, MixerTape, Pass, Stream, scaled};
use crate::noise::embedding_noise;
use crate::{Model, Tokens, TrainingPass};

/// What [`Model::backward`] needs from [`Model::forward`].
pub struct Tape<'a, B: Kernels> {
    pass: Pass<'a, B>,
    /// Only if the gradient goes through every layer.
    layer_embeddings: Option<LayerEmbeddingsTape<B>>,
    /// From the lowest layer that has anything to train, or has something below it.
    layers: Vec<Saved<B>>,
    /// The stream before the last norm, at the rows that predict something.
    last: Tensor<B, 2>,
    rows: Tensor<B, 1, Int>,
    /// Whether the last MLP saw only those rows.
    is_last_mlp_narrow: bool,
    head: HeadTape<B>,
    ids: Vec<u32>,
    balance: Option<Balance<B>>,
}

impl<B: Kernels> Tape<'_, B> {
    /// Adds `weight` times the routers' auxiliary loss to what [`Model::backward`] differentiates, and
    /// returns that loss, unweighted. Only a mixture of experts has one.
    pub fn add_router_loss(&mut self, weight: f64) -> Option<Scalar<B>> {
        let balance = self.balance.as_mut()?;
        balance.weight += weight;
        Some(balance.loss())
    }
}

enum Saved<B: Kernels> {
    All(Box<(MixerTape<B>, FeedForwardTape<B>)>),
    Input(Tensor<B, 2>),
    HostInput(Offloaded<B>),
}

impl<B: Kernels> Saved<B> {
    fn offloaded(&mut self) -> Option<&mut Offloaded<B>> {
        if let Self::HostInput(input) = self { Some(input) } else { None }
    }
}

impl<B: Kernels> Model<B> {
    /// Whether the gradient must go through all of the first layer: for the embedding, or for a trained norm.
    fn trains_from_start(&self, adapter: &Adapter<B>) -> bool {
        let is_vector = |layer: &usize| self.linear_layers()[*layer].kind == LayerKind::Vector;
        self.adapted_embedding(Some(adapter)).is_some_and(|table| table.is_trained())
            || (0..self.head_layer()).filter(is_vector).any(|layer| adapter.whole(layer).is_some())
    }

    /// The layers that no gradient needs to go through, because nothing in or below them is trained.
    fn untrained_layers(&self, adapter: &Adapter<B>) -> usize {
        if self.trains_from_start(adapter) {
            return 0;
        }
        let is_trained =
            |layer: &usize| adapter.low_rank(*layer).is_some() || adapter.whole(*layer).is_some();
        let lowest = (0..self.linear_layers().len()).find(is_trained);
        let started = self.layers.partition_point(|layer| lowest.is_none_or(|at| layer.first_linear <= at));
        started.saturating_sub(1)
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
            let noise = floats(noise, [tokens.count(), width], self.dtype(), &self.device());
            stream = stream.with_noise(scaled(noise, self.config.noise_scale));
        }
        let mut balance = self.config.router().map(|router| Balance::new(&tokens.spans, router.experts));
        let (rows, untrained) = (indices(&tokens.rows, &self.device()), self.untrained_layers(adapter));
        let layer_embeddings = self.embed_for_layers(tokens, &stream, &pass).filter(|_| untrained == 0);
        // The last layer's tape is needed at once, so dropping it saves nothing unless its MLP is then cut up.
        let last = self.layers.len() - 1;
        let recomputed = training.recomputed_layers.min(last + usize::from(tokens.count() > pass.chunk_rows));
        // Dropout's masks, the routers' loss and the layers' own inputs go by a token's place in the whole batch.
        let has_dropout = training.dropout && adapter.config().dropout > 0.0;
        let is_last_mlp_narrow =
            recomputed <= last && !has_dropout && balance.is_none() && self.config.layer_embeddings.is_none();

        for (index, layer) in self.layers.iter().enumerate() {
            let (mixed, mixer_tape) = layer.mixer_forward(stream, &pass);
            if index < recomputed.max(untrained) {
                let input = mixer_tape.into_input();
                layers.extend((index >= untrained).then(|| match training.offload_inputs {
                    true => Saved::HostInput(Offloaded::new(input)),
                    false => Saved::Input(input),
                }));
                stream = layer.mlp_without_tape(mixed, &pass, balance.as_mut());
                // The copy has had the MLP's time.
                layers.last_mut().and_then(Saved::offloaded).into_iter().for_each(Offloaded::release);
                continue;
            }
            let mixed = if index == last && is_last_mlp_narrow { mixed.select(&rows) } else { mixed };
            let (output, mlp_tape) = layer.mlp_forward(mixed, &pass);
            mlp_tape.add_loads(balance.as_mut());
            layers.push(Saved::All(Box::new((mixer_tape, mlp_tape))));
            stream = output;
        }
        let stream = if is_last_mlp_narrow { stream } else { stream.select(&rows) };
        let [last, hidden] = self.last_norm(&pass).forward(stream, &pass);
        let (found, head) = self.head_log_probs(hidden, (tokens, &pass), training.temperature, true);
        let (head, ids) = (head.expect("it was asked for"), tokens.ids.clone());
        (
            found.values,
            Tape { pass, layer_embeddings, layers, last, rows, is_last_mlp_narrow, head, ids, balance },
        )
    }

    /// Adds the adapter's gradient to `gradients`, which is as long as its buffer. `d_log_probs` is
    /// the loss's f32 gradient for each log-probability.
    pub fn backward(&self, tape: Tape<'_, B>, d_log_probs: Tensor<B, 1>, gradients: &mut Tensor<B, 1>) {
        let Tape { pass, layer_embeddings, mut layers, last, rows, is_last_mlp_narrow, head, ids, balance } =
            tape;
        let d_log_probs = d_log_probs.unsqueeze_dim(1);
        head.add_gradients(d_log_probs.clone(), gradients);
        let d_last = self.last_norm(&pass).backward(last, head.hidden_gradient(d_log_probs), None, gradients);
        drop(head);
        let from_start = pass.adapter.is_some_and(|adapter| self.trains_from_start(adapter));
        let (device, dtype, balance) = (self.device(), self.dtype(), balance.as_ref());
        let spread = |d_rows: Tensor<B, 2>| {
            let zeros = Tensor::zeros([pass.spans.tokens(), self.config.hidden], (&device, DType::F32));
            zeros.select_assign(0, rows.clone(), d_rows.cast(DType::F32), IndexingUpdateOp::Add).cast(dtype)
        };
        let (mut d_stream, mut is_narrow) =
            if is_last_mlp_narrow { (d_last, true) } else { (spread(d_last), false) };

        for layer in self.layers.iter().rev() {
            let Some(saved) = layers.pop() else { break };
            let recompute = |input, d_stream, gradients: &mut _| {
                let (mixed, tape) = layer.mixer_forward(Stream::new(input), &pass);
                (tape, layer.mlp_recomputed_backward((mixed, &pass), d_stream, gradients, balance))
            };
            let (tape, d_mixed) = match saved {
                Saved::All(tapes) => (tapes.0, layer.mlp_backward(tapes.1, d_stream, gradients, balance)),
                Saved::Input(input) => recompute(input, d_stream, gradients),
                Saved::HostInput(input) => recompute(input.into_tensor(), d_stream, gradients),
            };
            // The MLP's buffers are free again, and the copy has the mixer's time.
            layers.last_mut().and_then(Saved::offloaded).into_iter().for_each(Offloaded::prefetch);
            let d_mixed = if std::mem::take(&mut is_narrow) { spread(d_mixed) } else { d_mixed };
            match layer.mixer_backward(tape, d_mixed, gradients, !layers.is_empty() || from_start) {
                Some(d_input) => d_stream = d_input,
                None => return drop(layer_embeddings.map(|tape| tape.backward(gradients))),
            }
        }
        if let Some(tape) = layer_embeddings {
            d_stream = d_stream + tape.backward(gradients);
        }
        if let Some(table) = self.adapted_embedding(pass.adapter) {
            let d_embedded = scaled(d_stream, self.config.embedding_scale);
            table.embed_backward((&ids, self.config.padding_token), d_embedded, gradients);
        }
    }
}
