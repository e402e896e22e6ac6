//! The forward pass that keeps a tape, and the backward pass that plays it.

use burn::tensor::backend::Backend;
use burn::tensor::{DType, IndexingUpdateOp, Int, Tensor};
use kernels::{Dropout, Kernels, add_into, indices};
use lora::{Adapter, LayerKind};

use crate::layers::{Balance, LayerTape, Pass, Stream};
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
    /// Keeps only each layer's input, and computes the rest again in the backward pass.
    pub recompute: bool,
    /// What the logits are divided by.
    pub temperature: f32,
}

impl TrainingPass {
    /// The first batch of a step, with dropout and without recomputation.
    pub fn new(seed: u64, step: u64) -> Self {
        Self { seed, step, first_token: 0, dropout: true, recompute: false, temperature: 1.0 }
    }

    pub(crate) fn mask<A: Backend>(&self, adapter: &Adapter<A>, layer: usize) -> Option<Dropout> {
        let mask = adapter.dropout(layer, self.seed, self.step).filter(|_| self.dropout)?;
        Some(mask.from_row(self.first_token))
    }
}

/// What [`Model::backward`] needs from [`Model::forward`].
pub struct Tape<'a, B: Kernels> {
    pass: Pass<'a, B>,
    layers: Vec<Kept<B>>,
    /// The stream before the last norm, at the rows that predict something.
    last: Tensor<B, 2>,
    rows: Tensor<B, 1, Int>,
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
    All(Box<LayerTape<B>>),
    Input(Tensor<B, 2>),
}

impl<B: Kernels> Model<B> {
    /// The f32 log-probability of each of the batch's targets, and a tape for their gradient.
    pub fn forward<'a>(
        &self,
        tokens: &Tokens,
        adapter: &'a Adapter<B>,
        training: TrainingPass,
    ) -> (Tensor<B, 1>, Tape<'a, B>) {
        let pass = self.pass(tokens, Some(adapter), Some(training));
        let (mut stream, mut layers) = (self.embed(tokens, Some(adapter)), Vec::new());
        let mut balance = self.config.mixture().map(|mixture| Balance::new(&tokens.spans, mixture.experts));
        for (index, layer) in self.layers.iter().enumerate() {
            let (next, tape) = layer.forward(stream, &pass);
            balance.iter_mut().zip(tape.routing()).for_each(|(balance, routing)| balance.add(routing));
            // The last layer's tape is needed at once, so dropping it would save nothing.
            let drops = training.recompute && index + 1 < self.layers.len();
            layers.push(if drops { Kept::Input(tape.input) } else { Kept::All(Box::new(tape)) });
            stream = next;
        }
        let rows = indices(&tokens.rows, &self.device());
        let [last, hidden] = stream.normalise(&self.norm).map(|all| all.select(0, rows.clone()));
        let (trained, temperature) = (self.trained(Some(adapter), LayerKind::Head), training.temperature);
        let head = self.head_for(trained.as_ref());
        let found = B::log_probs(hidden.clone(), &head, self.token_ids(&tokens.targets), temperature, true);
        let slopes = found.slopes.expect("slopes were asked for");
        let head_rows = trained.map(|rows| {
            rows.head_slopes(&head, hidden, (&tokens.targets, found.values.clone()), temperature)
        });
        (found.values, Tape { pass, layers, last, rows, slopes, ids: tokens.ids.clone(), head_rows, balance })
    }

    /// Adds the adapter's gradient to `gradients`, which is as long as its buffer. `d_log_probs` is
    /// the loss's f32 gradient for each log-probability.
    pub fn backward(&self, tape: Tape<'_, B>, d_log_probs: Tensor<B, 1>, gradients: &mut Tensor<B, 1>) {
        let Tape { pass, layers, last, rows, slopes, ids, head_rows, balance } = tape;
        let (d_log_probs, embedding) =
            (d_log_probs.unsqueeze_dim(1), self.trained(pass.adapter, LayerKind::Embedding));
        if let Some(rows) = head_rows {
            add_into(gradients, rows.place.clone(), rows.backward(d_log_probs.clone()));
        }
        let d_hidden = (slopes * d_log_probs).cast(self.dtype());
        let d_last = B::rms_norm_backward(last, &self.norm, d_hidden, None).cast(DType::F32);
        let zeros = Tensor::zeros([pass.spans.tokens(), self.config.hidden], (&self.device(), DType::F32));
        let mut d_stream = zeros.select_assign(0, rows, d_last, IndexingUpdateOp::Add).cast(self.dtype());

        for (index, (layer, kept)) in self.layers.iter().zip(layers).enumerate().rev() {
            let tape = match kept {
                Kept::All(tape) => *tape,
                Kept::Input(input) => layer.forward(Stream::new(input), &pass).1,
            };
            // The first layer's input needs no gradient if the whole embedding is frozen.
            match layer.backward(
                tape,
                d_stream,
                gradients,
                balance.as_ref(),
                index > 0 || embedding.is_some(),
            ) {
                Some(d_input) => d_stream = d_input,
                None => return,
            }
        }
        if let Some(rows) = embedding {
            rows.embed_backward(&ids, d_stream, gradients);
        }
    }
}
