use std::slice;

use burn::tensor::Tensor;
use kernels::ops::{self, Ops};
use kernels::{Attended, Heads, Kernels, Norm, Rotary, Spans};
use nf4_quant::Nf4Backend;

use super::gate::{GateTape, gate};
use super::{Linear, LinearTape, Pass};
use crate::Error;
use crate::description::{AttentionConfig, QueryKeyNorms};
use crate::loader::Loader;

/// Causal attention with grouped queries and a rotary embedding.
#[derive(Debug)]
pub(crate) struct Attention<B: Kernels> {
    heads: Heads,
    /// Whether the queries' projection gives each head a gate after its query.
    is_gated: bool,
    qkv: Linear<B>,
    /// For the queries and the keys: over each head, or over all of them.
    head_norms: Option<[Norm<B>; 2]>,
    whole_norms: Option<[Norm<B>; 2]>,
    /// Its index among the model's rotary tables.
    rotary_table: usize,
    output: Linear<B>,
}

pub(crate) struct AttentionTape<B: Kernels> {
    heads: Heads,
    spans: Spans,
    rotary: Rotary<B>,
    qkv: LinearTape<B>,
    whole_norms: Option<([Norm<B>; 2], Tensor<B, 2>)>,
    unrotated: Option<Tensor<B, 2>>,
    rotated: Tensor<B, 2>,
    attended: Attended<B>,
    gate: Option<GateTape<B>>,
    output: LinearTape<B>,
}

impl<B: Nf4Backend> Attention<B> {
    pub fn load(loader: &mut Loader<'_, B>, config: &AttentionConfig) -> Result<Self, Error> {
        let (head_norms, whole_norms) = match &config.norms {
            Some(QueryKeyNorms::EachHead([query, key])) => {
                (Some([loader.norm(query)?, loader.norm(key)?]), None)
            }
            Some(QueryKeyNorms::AllHeads([query, key])) => {
                (None, Some([loader.norm(query)?, loader.norm(key)?]))
            }
            None => (None, None),
        };
        Ok(Self {
            heads: config.heads,
            is_gated: config.is_gated,
            head_norms,
            whole_norms,
            rotary_table: loader.rotary.index_for(config),
            qkv: Linear::load(loader, &config.inputs)?,
            output: Linear::load(loader, slice::from_ref(&config.output))?,
        })
    }
}

/// The queries, the keys and the values.
fn sections<A: Ops>(qkv: Tensor<A, 2>, heads: Heads) -> [Tensor<A, 2>; 3] {
    let (queries, keys) = (heads.query_width(), heads.key_width());
    [(0, queries), (queries, keys), (queries + keys, keys)]
        .map(|(start, width)| qkv.clone().narrow(1, start, width))
}

impl<B: Kernels> Attention<B> {
    /// Applies the norms over all heads. Those over each head are part of the rotation.
    fn normalise<A: Ops<Plain = B>>(&self, qkv: Tensor<A, 2>) -> Tensor<A, 2> {
        let Some([query, key]) = &self.whole_norms else { return qkv };
        let [queries, keys, values] = sections(qkv, self.heads);
        let ([_, queries], [_, keys]) = (ops::rms_norm(queries, None, query), ops::rms_norm(keys, None, key));
        Tensor::cat(vec![queries, keys, values], 1)
    }

    fn rotary(&self, tables: &[Rotary<B>]) -> Rotary<B> {
        let shared = &tables[self.rotary_table];
        match &self.head_norms {
            Some([query, key]) => {
                shared.clone().with_norms(query.weight.clone(), key.weight.clone(), query.epsilon)
            }
            None => shared.clone(),
        }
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
        let (heads, spans, rotary) = (self.heads, pass.spans.clone(), self.rotary(&pass.rotary));
        let (projected, gates, qkv) = self.project(x, pass);
        let whole_norms = self.whole_norms.clone().map(|norms| (norms, A::plain(projected.clone())));
        let projected = self.normalise(projected);
        let unrotated = rotary.normalises().then(|| A::plain(projected.clone()));
        let rotated = ops::rope(projected, heads, &rotary);
        let (mixed, attended) = ops::attention(rotated.clone(), heads, &spans);
        let (mixed, gate) = gated(mixed, gates);
        let (result, output) = self.output.forward(mixed, pass);
        (
            result,
            AttentionTape {
                heads,
                spans,
                rotary,
                qkv,
                whole_norms,
                unrotated,
                rotated: A::plain(rotated),
                attended,
                gate,
                output,
            },
        )
    }

    /// Adds the batch's keys and values to `cache`, and attends to it.
    pub fn forward_cached(
        &self,
        x: Tensor<B, 2>,
        pass: &Pass<'_, B>,
        cache: &mut Tensor<B, 2>,
    ) -> Tensor<B, 2> {
        let (projected, gates, _) = self.project(x, pass);
        let rotated = B::rope(self.normalise(projected), self.heads, &self.rotary(&pass.rotary));
        B::cache_keys(cache, rotated.clone(), self.heads, &pass.spans);
        let mixed = B::attend(rotated, Some(cache), self.heads, &pass.spans).output;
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
        let mut d_qkv = B::rope_backward(self.unrotated, heads, &self.rotary, d_rotated);
        if let Some(([query, key], projected)) = self.whole_norms {
            let ([queries, keys, _], [d_queries, d_keys, d_values]) =
                (sections(projected, heads), sections(d_qkv, heads));
            let d_queries = B::rms_norm_backward(queries, &query, d_queries, None);
            d_qkv = Tensor::cat(vec![d_queries, B::rms_norm_backward(keys, &key, d_keys, None), d_values], 1);
        }
        let Some(d_gates) = d_gates else { return (self.qkv, d_qkv) };
        let (width, shape) = (heads.query_width(), [self.spans.tokens(), heads.queries, heads.size]);
        let pairs =
            Tensor::cat(vec![d_qkv.clone().narrow(1, 0, width).reshape(shape), d_gates.reshape(shape)], 2);
        (self.qkv, Tensor::cat(vec![pairs.flatten(1, 2), d_qkv.narrow(1, width, 2 * heads.key_width())], 1))
    }
}
