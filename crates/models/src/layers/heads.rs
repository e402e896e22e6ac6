//! From the projections' output to the queries, keys and values that attention takes.

use burn::tensor::{DType, Int, Tensor};
use kernels::ops::{self, Ops};
use kernels::{Heads, Kernels, Norm, Rotary, floats, indices};
use nf4_quant::Nf4Backend;

use super::Pass;
use super::links::Shelf;
use crate::Error;
use crate::description::{AttentionConfig, KeysAndValues, QueryGain, QueryKeyNorms};
use crate::loader::Loader;

/// Norms, the rotary embedding, and what some families do around those.
#[derive(Debug, Clone)]
pub(super) struct HeadSteps<B: Kernels> {
    heads: Heads,
    pub source: KeysAndValues,
    /// For the queries and the keys, over each head. They are part of the rotation.
    head_norms: Option<[Norm<B>; 2]>,
    /// For the queries, the keys and the values. Each takes runs of its own width.
    other_norms: [Option<Norm<B>>; 3],
    /// The order of columns in which neighbours lie where the kernels turn them together, and the way back.
    orders: Option<[Tensor<B, 1, Int>; 2]>,
    /// Its index among the model's rotary tables.
    rotary_table: usize,
    query_gain: Option<QueryGain>,
}

pub(super) struct HeadsTape<B: Kernels> {
    steps: HeadSteps<B>,
    rotary: Rotary<B>,
    unnormed: Option<Tensor<B, 2>>,
    unrotated: Option<Tensor<B, 2>>,
    gains: Option<Tensor<B, 2>>,
    d_keys: Shelf<usize, B>,
}

impl<B: Nf4Backend> HeadSteps<B> {
    pub fn load(loader: &mut Loader<'_, B>, config: &AttentionConfig) -> Result<Self, Error> {
        let (heads, mut head_norms, mut other_norms) = (config.heads, None, [None, None, None]);
        match &config.norms {
            Some(QueryKeyNorms::EachHead([query, key])) => {
                head_norms = Some([loader.norm(query)?, loader.norm(key)?])
            }
            Some(QueryKeyNorms::Queries(query)) => {
                head_norms = loader.norm(query).map(|own| Some([own.clone(), own]))?
            }
            Some(QueryKeyNorms::AllHeads([query, key])) => {
                other_norms = [Some(loader.norm(query)?), Some(loader.norm(key)?), None];
            }
            None => {}
        }
        let ones = || Tensor::ones([heads.size], (loader.device, DType::F32));
        other_norms[2] = config.value_norm_epsilon.map(|epsilon| Norm { weight: ones(), epsilon });
        let turned = config.rope.as_ref().filter(|_| config.turns_neighbours).map(|rope| rope.width());
        Ok(Self {
            heads,
            source: config.source,
            head_norms,
            other_norms,
            orders: turned
                .map(|width| parted_neighbours(heads, width).map(|order| indices(&order, loader.device))),
            rotary_table: loader.rotary.index_for(config),
            query_gain: config.query_gain,
        })
    }
}

/// The even ones first among the `turned` columns of each query and key head, and the inverse of that. No score changes.
fn parted_neighbours(heads: Heads, turned: usize) -> [Vec<u32>; 2] {
    let (mut order, mut back) = (Vec::new(), vec![0; heads.width()]);
    for column in 0..heads.width() {
        let place = column % heads.size;
        let moves = place < turned && column < heads.width() - heads.key_width();
        let source =
            if moves { column - place + place % (turned / 2) * 2 + place / (turned / 2) } else { column };
        order.push(source as u32);
        back[source] = column as u32;
    }
    [order, back]
}

/// The queries, the keys and the values.
fn sections<A: Ops>(qkv: Tensor<A, 2>, heads: Heads) -> [Tensor<A, 2>; 3] {
    let (queries, keys) = (heads.query_width(), heads.key_width());
    [(0, queries), (queries, keys), (queries + keys, keys)]
        .map(|(start, width)| qkv.clone().narrow(1, start, width))
}

/// The queries, and the keys and values together.
fn halves<A: Ops>(qkv: Tensor<A, 2>, heads: Heads) -> [Tensor<A, 2>; 2] {
    [qkv.clone().narrow(1, 0, heads.query_width()), qkv.narrow(1, heads.query_width(), 2 * heads.key_width())]
}

/// `x` with a row for each run that `norm` takes.
pub(super) fn in_runs<A: Ops>(x: Tensor<A, 2>, norm: &Norm<A::Plain>) -> Tensor<A, 2> {
    let ([rows, columns], width) = (x.dims(), norm.weight.dims()[0]);
    if columns == width { x } else { x.reshape([rows * columns / width, width]) }
}

fn with_gains<A: Ops>(qkv: Tensor<A, 2>, heads: Heads, gains: Option<Tensor<A::Plain, 2>>) -> Tensor<A, 2> {
    let Some(gains) = gains else { return qkv };
    let [queries, rest] = halves(qkv, heads);
    Tensor::cat(vec![queries * A::constant(gains), rest], 1)
}

impl<B: Kernels> HeadSteps<B> {
    /// `[tokens, 1]`, unless each would be 1.
    fn gains<A: Ops<Plain = B>>(&self, pass: &Pass<'_, A>, like: Tensor<B, 2>) -> Option<Tensor<B, 2>> {
        let gain = self.query_gain.filter(|gain| gain.bears_on(&pass.spans))?;
        let gains = pass.spans.positions().into_iter().map(|position| gain.at(position as usize)).collect();
        Some(floats(gains, [pass.spans.tokens(), 1], like.dtype(), &like.device()))
    }

    /// With a cache, a layer that attends to another's keys and values gets zeros for them here.
    pub fn forward<A: Ops<Plain = B>>(
        &self,
        projected: Tensor<A, 2>,
        pass: &Pass<'_, A>,
        has_cache: bool,
    ) -> (Tensor<A, 2>, HeadsTape<B>) {
        let (heads, mut rotary) = (self.heads, pass.rotary[self.rotary_table].clone());
        if let Some([query, key]) = &self.head_norms {
            rotary = rotary.with_norms(query.weight.clone(), key.weight.clone(), query.epsilon);
        }
        let missing = match heads.width() - projected.dims()[1] {
            0 => None,
            keys if keys == heads.key_width() => Some(projected.clone().narrow(1, heads.query_width(), keys)),
            both => {
                Some(Tensor::zeros([pass.spans.tokens(), both], (&projected.device(), projected.dtype())))
            }
        };
        let mut qkv = missing.into_iter().fold(projected, |own, more| Tensor::cat(vec![own, more], 1));

        let unnormed = self.other_norms.iter().any(Option::is_some).then(|| A::plain(qkv.clone()));
        if unnormed.is_some() {
            let normalise = |(x, norm): (Tensor<A, 2>, &Option<Norm<B>>)| match norm {
                Some(norm) => {
                    ops::rms_norm(in_runs(x.clone(), norm), None, norm)[1].clone().reshape(x.dims())
                }
                None => x,
            };
            qkv = Tensor::cat(
                sections(qkv, heads).into_iter().zip(&self.other_norms).map(normalise).collect(),
                1,
            );
        }
        if let Some([order, back]) = self.orders.clone() {
            let parted = A::plain(qkv.clone()).select(1, order);
            qkv = A::record([qkv], parted, move |d_parted| [d_parted.select(1, back.clone())]);
        }
        let (unrotated, gains) =
            (rotary.normalises().then(|| A::plain(qkv.clone())), self.gains(pass, A::plain(qkv.clone())));
        let mut qkv = with_gains(ops::rope(qkv, heads, &rotary), heads, gains.clone());
        match self.source {
            _ if has_cache => {}
            KeysAndValues::Own => {}
            KeysAndValues::Lent { layer } => {
                let [_, both] = halves(qkv.clone(), heads);
                pass.links.keys.lock().insert(layer, both);
            }
            KeysAndValues::Borrowed { layer } => {
                let [queries, _] = halves(qkv, heads);
                qkv = Tensor::cat(vec![queries, pass.links.keys.lock()[&layer].clone()], 1);
            }
        }
        let d_keys = pass.links.d_keys.clone();
        (qkv, HeadsTape { steps: self.clone(), rotary, unnormed, unrotated, gains, d_keys })
    }
}

impl<B: Kernels> HeadsTape<B> {
    /// The gradient of the projections' output, which is `width` wide.
    pub fn backward(self, mut d_qkv: Tensor<B, 2>, width: usize) -> Tensor<B, 2> {
        let HeadSteps { heads, source, other_norms, orders, .. } = self.steps;
        match source {
            KeysAndValues::Own => {}
            KeysAndValues::Lent { layer } => {
                let (dtype, [d_queries, d_own]) = (d_qkv.dtype(), halves(d_qkv, heads));
                let d_both =
                    self.d_keys.lock().remove(&layer).into_iter().fold(d_own.cast(DType::F32), Tensor::add);
                d_qkv = Tensor::cat(vec![d_queries, d_both.cast(dtype)], 1);
            }
            KeysAndValues::Borrowed { layer } => {
                let [d_queries, d_both] = halves(d_qkv, heads);
                d_qkv = Tensor::cat(vec![d_queries, d_both.zeros_like()], 1);
                self.d_keys.add(layer, d_both);
            }
        }
        d_qkv = B::rope_backward(self.unrotated, heads, &self.rotary, with_gains(d_qkv, heads, self.gains));
        if let Some([_, back]) = orders {
            d_qkv = d_qkv.select(1, back);
        }
        if let Some(unnormed) = self.unnormed {
            let parts = sections(unnormed, heads).into_iter().zip(sections(d_qkv, heads)).zip(&other_norms);
            let through = |((x, d_normed), norm): ((Tensor<B, 2>, _), &Option<_>)| match norm {
                Some(norm) => {
                    B::rms_norm_backward(in_runs(x.clone(), norm), norm, in_runs(d_normed, norm), None)
                        .reshape(x.dims())
                }
                None => d_normed,
            };
            d_qkv = Tensor::cat(parts.map(through).collect(), 1);
        }
        if width == heads.width() {
            return d_qkv;
        }
        let [d_queries, d_keys, d_values] = sections(d_qkv, heads);
        if width == heads.query_width() {
            d_queries
        } else {
            Tensor::cat(vec![d_queries, d_keys + d_values], 1)
        }
    }
}
