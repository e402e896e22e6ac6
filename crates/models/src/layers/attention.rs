use std::slice;

use burn::tensor::Tensor;
use kernels::ops::{self, Ops};
use kernels::{Attended, Heads, Kernels, Spans};
use nf4_quant::Nf4Backend;

use super::gate::{GateTape, gate};
use super::heads::{HeadSteps, HeadsTape};
use super::{Linear, LinearTape, Pass};
use crate::Error;
use crate::description::{AttentionConfig, KeysAndValues};
use crate::loader::Loader;

/// Causal attention with grouped queries and a rotary embedding.
#[derive(Debug)]
pub(crate) struct Attention<B: Kernels> {
    heads: Heads,
    /// Whether the queries' projection gives each head a gate after its query.
    is_gated: bool,
    qkv: Linear<B>,
    steps: HeadSteps<B>,
    sinks: Option<Tensor<B, 1>>,
    output: Linear<B>,
}

pub(crate) struct AttentionTape<B: Kernels> {
    heads: Heads,
    spans: Spans,
    qkv: LinearTape<B>,
    /// That of the projections' output, gates aside.
    width: usize,
    steps: HeadsTape<B>,
    rotated: Tensor<B, 2>,
    attended: Attended<B>,
    gate: Option<GateTape<B>>,
    output: LinearTape<B>,
}

impl<B: Nf4Backend> Attention<B> {
    pub fn load(loader: &mut Loader<'_, B>, config: &AttentionConfig) -> Result<Self, Error> {
        Ok(Self {
            heads: config.heads,
            is_gated: config.is_gated,
            steps: HeadSteps::load(loader, config)?,
            sinks: config.sinks.as_ref().map(|sinks| loader.vector(sinks)).transpose()?,
            qkv: Linear::load(loader, &config.inputs)?,
            output: Linear::load(loader, slice::from_ref(&config.output))?,
        })
    }
}

impl<B: Kernels> Attention<B> {
    /// The earlier layer whose keys and values it attends to, if it has none of its own.
    pub fn lender(&self) -> Option<usize> {
        if let KeysAndValues::Borrowed { layer } = self.steps.source { Some(layer) } else { None }
    }

    /// The queries, keys and values of `x`, and the gates if there are any.
    fn project<A: Ops<Plain = B>>(
        &self,
        x: Tensor<A, 2>,
        pass: &Pass<'_, A>,
    ) -> (Tensor<A, 2>, Option<Tensor<A, 2>>, LinearTape<B>) {
        let (projected, tape) = self.qkv.forward(x, pass);
        if !self.is_gated {
            return (projected, None, tape);
        }
        let (heads, width) = (self.heads, self.heads.query_width());
        let pairs = projected.clone().narrow(1, 0, 2 * width).reshape([
            pass.spans.tokens(),
            heads.queries,
            2 * heads.size,
        ]);
        let [queries, gates] =
            [0, heads.size].map(|start| pairs.clone().narrow(2, start, heads.size).flatten(1, 2));
        (
            Tensor::cat(vec![queries, projected.narrow(1, 2 * width, 2 * heads.key_width())], 1),
            Some(gates),
            tape,
        )
    }

    pub fn forward<A: Ops<Plain = B>>(
        &self,
        x: Tensor<A, 2>,
        pass: &Pass<'_, A>,
    ) -> (Tensor<A, 2>, AttentionTape<B>) {
        let (heads, spans) = (self.heads, pass.spans.clone());
        let (projected, gates, qkv) = self.project(x, pass);
        let (width, (rotated, steps)) = (projected.dims()[1], self.steps.forward(projected, pass, false));
        let (mixed, attended) = ops::attention(rotated.clone(), heads, &spans, self.sinks.as_ref());
        let (mixed, gate) = gated(mixed, gates);
        let ((result, output), rotated) = (self.output.forward(mixed, pass), A::plain(rotated));
        (result, AttentionTape { heads, spans, qkv, width, steps, rotated, attended, gate, output })
    }

    /// Adds the batch's keys and values to `cache`, unless that is its [`lender`](Self::lender)'s, and attends to it.
    pub fn forward_cached(
        &self,
        x: Tensor<B, 2>,
        pass: &Pass<'_, B>,
        cache: &mut Tensor<B, 2>,
        window_spans: &Spans,
    ) -> Tensor<B, 2> {
        let spans = if self.heads.window.is_some() { window_spans } else { &pass.spans };
        let (projected, gates, _) = self.project(x, pass);
        let rotated = self.steps.forward(projected, pass, true).0;
        if self.lender().is_none() {
            B::cache_keys(cache, rotated.clone(), self.heads, spans);
        }
        let attended = B::attend(rotated, Some(cache), self.heads, spans);
        let mixed = self.sinks.iter().fold(attended, B::add_sinks).output;
        self.output.forward(gated(mixed, gates).0, pass).0
    }
}

fn gated<A: Ops>(
    mixed: Tensor<A, 2>,
    gates: Option<Tensor<A, 2>>,
) -> (Tensor<A, 2>, Option<GateTape<A::Plain>>) {
    let Some(gates) = gates else { return (mixed, None) };
    let (output, tape) = gate(mixed, gates);
    (output, Some(tape))
}

impl<B: Kernels> AttentionTape<B> {
    /// Goes back as far as the input projection, and returns its tape and its output's gradient:
    /// only the caller knows whether the input needs a gradient.
    pub fn backward(
        self,
        d_output: Tensor<B, 2>,
        gradients: &mut Tensor<B, 1>,
    ) -> (LinearTape<B>, Tensor<B, 2>) {
        let (heads, d_gated) = (self.heads, self.output.backward(d_output, gradients));
        let (d_mixed, d_gates) = match self.gate.map(|gate| gate.backward(d_gated.clone())) {
            Some([d_mixed, d_gates]) => (d_mixed, Some(d_gates)),
            None => (d_gated, None),
        };
        let d_rotated = B::attend_backward(self.rotated, heads, &self.spans, self.attended, d_mixed);
        let d_qkv = self.steps.backward(d_rotated, self.width);
        let Some(d_gates) = d_gates else { return (self.qkv, d_qkv) };
        let (width, shape) = (heads.query_width(), [self.spans.tokens(), heads.queries, heads.size]);
        let pairs =
            Tensor::cat(vec![d_qkv.clone().narrow(1, 0, width).reshape(shape), d_gates.reshape(shape)], 2);
        (self.qkv, Tensor::cat(vec![pairs.flatten(1, 2), d_qkv.narrow(1, width, 2 * heads.key_width())], 1))
    }
}
