use burn::tensor::Tensor;
use kernels::ops::{self, LinearTape, Ops};
use kernels::{Attended, Heads, Kernels, Norm, Rotary, Spans};
use nf4_quant::Nf4Backend;

use super::{Linear, Pass};
use crate::loader::Loader;
use crate::{Error, ModelConfig};

/// Causal attention with grouped queries and a rotary embedding.
#[derive(Debug)]
pub(crate) struct Attention<B: Kernels> {
    heads: Heads,
    qkv: Linear<B>,
    /// For the query heads and the key heads.
    head_norms: Option<[Norm<B>; 2]>,
    output: Linear<B>,
}

pub(crate) struct AttentionTape<B: Kernels> {
    heads: Heads,
    spans: Spans,
    rotary: Rotary<B>,
    qkv: LinearTape<B>,
    unrotated: Option<Tensor<B, 2>>,
    rotated: Tensor<B, 2>,
    attended: Attended<B>,
    output: LinearTape<B>,
}

impl<B: Nf4Backend> Attention<B> {
    pub fn load(loader: &mut Loader<'_, B>, name: &str, model: &ModelConfig) -> Result<Self, Error> {
        let (config, heads) = (&model.attention, model.attention.heads);
        let inputs =
            [("q_proj", heads.query_width()), ("k_proj", heads.key_width()), ("v_proj", heads.key_width())];
        let mut norm = |own| loader.norm(&format!("{name}.{own}"), heads.size, model.epsilon);
        Ok(Self {
            heads,
            head_norms: if config.head_norms { Some([norm("q_norm")?, norm("k_norm")?]) } else { None },
            qkv: loader.linear(name, model.hidden, &inputs, config.input_bias)?,
            output: loader.linear(
                name,
                heads.query_width(),
                &[("o_proj", model.hidden)],
                config.output_bias,
            )?,
        })
    }
}

impl<B: Kernels> Attention<B> {
    fn rotary(&self, shared: &Rotary<B>) -> Rotary<B> {
        match &self.head_norms {
            Some([query, key]) => {
                shared.clone().with_norms(query.weight.clone(), key.weight.clone(), query.epsilon)
            }
            None => shared.clone(),
        }
    }

    pub fn forward<A: Ops<Plain = B>>(
        &self,
        x: Tensor<A, 2>,
        pass: &Pass<'_, A>,
    ) -> (Tensor<A, 2>, AttentionTape<B>) {
        let (heads, spans, rotary) = (self.heads, pass.spans.clone(), self.rotary(&pass.rotary));
        let (projected, qkv) = self.qkv.forward(x, pass);
        let unrotated = rotary.normalises().then(|| A::plain(projected.clone()));
        let rotated = ops::rope(projected, heads, &rotary);
        let (mixed, attended) = ops::attention(rotated.clone(), heads, &spans);
        let (result, output) = self.output.forward(mixed, pass);
        (
            result,
            AttentionTape {
                heads,
                spans,
                rotary,
                qkv,
                unrotated,
                rotated: A::plain(rotated),
                attended,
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
        let rotated = B::rope(self.qkv.forward(x, pass).0, self.heads, &self.rotary(&pass.rotary));
        B::cache_keys(cache, rotated.clone(), self.heads, &pass.spans);
        self.output.forward(B::attend(rotated, Some(cache), self.heads, &pass.spans).output, pass).0
    }
}

impl<B: Kernels> AttentionTape<B> {
    /// Goes back as far as the input projection, and returns its tape and its output's gradient:
    /// only the caller knows whether the input needs a gradient.
    pub fn backward(
        self,
        d_output: Tensor<B, 2>,
        gradients: &mut Tensor<B, 1>,
    ) -> (LinearTape<B>, Tensor<B, 2>) {
        let d_mixed = self.output.backward(d_output, gradients);
        let d_rotated = B::attend_backward(self.rotated, self.heads, &self.spans, self.attended, d_mixed);
        (self.qkv, B::rope_backward(self.unrotated, self.heads, &self.rotary, d_rotated))
    }
}
