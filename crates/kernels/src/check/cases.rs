//! The suite's cases. Sizes sit at 1, and just under, at and over the kernels' tiles.

use burn::tensor::Tensor;

use super::inputs::{Inputs, Results, SmallUpdate};
use super::rowwise::{glu, log_probs};
use super::{families, generation, hybrid, mixture};
use crate::{
    Activation, AdamW, Dropout, Heads, Kernels, LowRank, Moments, Norm, Part, Projection, Rotary, Softening,
    Span, Spans, Weight, reference, to_floats,
};

/// Calls a kernel, or its reference in the reference's run.
macro_rules! call {
    ($kernel:ident($($argument:expr),*)) => {
        if REFERENCE { reference::$kernel($($argument),*) } else { B::$kernel($($argument),*) }
    };
}

#[derive(Debug)]
pub(super) enum Case {
    /// Each part's outputs and rank; rank 0 means no adapter.
    Linear {
        tokens: usize,
        width: usize,
        parts: &'static [(usize, usize)],
        bias: bool,
        dropout: bool,
    },
    /// An adapter whose term is too small to change the rounded product, and changes how the sum rounds.
    SmallUpdate {
        tokens: usize,
    },
    Norm {
        shape: [usize; 2],
        residual: bool,
    },
    Rope {
        tokens: usize,
        heads: Heads,
        pairs: usize,
        norms: bool,
    },
    Attention {
        heads: Heads,
        spans: Spans,
    },
    CachedAttention {
        heads: Heads,
        spans: Spans,
    },
    Hybrid(hybrid::Case),
    Generation(generation::Case),
    Mixture(mixture::Case),
    Family(families::Case),
    Glu {
        shape: [usize; 2],
        activation: Activation,
    },
    /// The plain product and sums.
    Plain {
        shape: [usize; 2],
    },
    LogProbs {
        shape: [usize; 2],
        vocabulary: usize,
        softening: Softening,
    },
    AdamW {
        count: usize,
    },
}

impl Case {
    pub fn typical() -> Vec<Self> {
        let shared = Spans::new(vec![Span::new(0..70), Span::new(70..150).after(0..70), Span::new(150..283)]);
        let cached =
            Spans::new(vec![Span::cached(0..1, 80..150).after(0..75), Span::cached(1..10, 150..170)]);
        let parts = &[(256, 16), (128, 16), (128, 16)];
        let mut cases = vec![
            Self::Linear { tokens: 200, width: 512, parts, bias: true, dropout: true },
            Self::Linear { tokens: 70, width: 128, parts: &[(320, 32)], bias: false, dropout: false },
            Self::Norm { shape: [9, 2560], residual: true },
            Self::Rope { tokens: 33, heads: Heads::new(4, 2, 128), pairs: 64, norms: true },
            Self::Attention { heads: Heads::new(2, 1, 128), spans: shared },
            Self::CachedAttention { heads: Heads::new(2, 1, 128), spans: cached },
            Self::Glu { shape: [9, 1536], activation: Activation::Silu },
            Self::LogProbs { shape: [40, 64], vocabulary: 2560, softening: 0.9.into() },
            Self::AdamW { count: 30_000 },
        ];
        cases.extend(generation::Case::typical().into_iter().map(Self::Generation));
        cases
    }

    pub fn edges() -> Vec<Self> {
        let linear =
            |tokens, width, parts, bias, dropout| Self::Linear { tokens, width, parts, bias, dropout };
        let mut cases = vec![
            linear(1, 1, &[(1, 1)], false, false),
            linear(5, 63, &[(63, 3)], true, false),
            linear(6, 64, &[(64, 16), (16, 16), (16, 16)], true, true),
            linear(7, 65, &[(65, 17), (15, 0), (33, 1)], false, true),
            linear(25, 257, &[(129, 0)], true, false),
            linear(23, 2113, &[(17, 8), (48, 65)], false, false),
            linear(24, 40, &[(2113, 4)], false, true),
            linear(2113, 34, &[(18, 2), (2, 2)], true, false),
            Self::Rope { tokens: 1, heads: Heads::new(1, 1, 2), pairs: 1, norms: false },
            Self::Rope { tokens: 70, heads: Heads::new(9, 3, 64), pairs: 32, norms: false },
            Self::Rope { tokens: 9, heads: Heads::new(4, 2, 128), pairs: 64, norms: true },
            Self::Rope { tokens: 5, heads: Heads::new(2, 1, 34), pairs: 5, norms: true },
            Self::LogProbs { shape: [1, 1], vocabulary: 1, softening: 1.0.into() },
            Self::LogProbs { shape: [7, 64], vocabulary: 1535, softening: 1.0.into() },
            Self::LogProbs { shape: [25, 33], vocabulary: 3073, softening: 0.7.into() },
            Self::LogProbs { shape: [2049, 16], vocabulary: 65, softening: 1.3.into() },
        ];
        for shape in [[1, 1], [3, 15], [2, 16], [5, 17], [70, 576], [2, 4097]] {
            cases.extend([false, true].map(|residual| Self::Norm { shape, residual }));
            cases.extend([Self::Glu { shape, activation: Activation::Silu }, Self::Plain { shape }]);
        }
        cases.extend([1, 15, 8192, 20_001].map(|count| Self::AdamW { count }));
        cases.extend([3, 70].map(|tokens| Self::SmallUpdate { tokens }));
        cases.extend(Self::attention_cases());
        cases.extend(generation::Case::edges().into_iter().map(Self::Generation));
        cases.extend(hybrid::Case::edges().into_iter().map(Self::Hybrid));
        cases.extend(mixture::Case::edges().into_iter().map(Self::Mixture));
        cases.extend(families::Case::edges().into_iter().map(Self::Family));
        cases
    }

    fn attention_cases() -> Vec<Self> {
        let plain = |heads, lengths: &[usize]| Self::Attention {
            heads,
            spans: Spans::from_lengths(lengths.to_vec()),
        };
        let shared = Spans::new(vec![
            Span::new(0..3),
            Span::new(3..38),
            Span::new(38..39).after(3..38),
            Span::new(39..105).after(3..38),
            Span::new(105..110),
            Span::new(110..117).after(105..109),
        ]);
        let cached = Spans::new(vec![
            Span::cached(0..1, 0..1),
            Span::cached(1..2, 40..105).after(1..34),
            Span::cached(2..21, 105..140).after(1..34),
            Span::cached(21..41, 150..170),
        ]);
        let keys = [(0..0, 0..1), (1..66, 66..67), (1..66, 67..70), (1..66, 70..134), (1..66, 134..175)];
        let decoding =
            (0..).zip(keys).map(|(row, (prefix, keys))| Span::cached(row..row + 1, keys).after(prefix));
        let decoding = Spans::new(decoding.collect());
        vec![
            // Enough blocks for the largest card, so that each takes a whole group of query heads.
            plain(Heads::new(8, 4, 64), &[1, 2, 3].repeat(44)),
            plain(Heads::new(2, 1, 128), &[127, 128, 129]),
            plain(Heads::new(2, 1, 80), &[130]),
            plain(Heads::new(1, 1, 96), &[65]),
            Self::CachedAttention { heads: Heads::new(7, 1, 128), spans: decoding.clone() },
            Self::CachedAttention { heads: Heads::new(2, 2, 256), spans: decoding.clone() },
            Self::CachedAttention { heads: Heads::new(4, 2, 80).within(Some(50)), spans: decoding },
            plain(Heads::new(1, 1, 2), &[1]),
            plain(Heads::new(6, 2, 64), &[15, 16, 17, 1, 63, 64, 65]),
            plain(Heads::new(2, 2, 128), &[47, 48, 49]),
            plain(Heads::new(7, 1, 22), &[129, 2]),
            plain(Heads::new(2, 1, 256), &[33]),
            plain(Heads::new(2, 1, 16), &[513]),
            plain(Heads::new(2, 1, 16).within(Some(1)), &[3]),
            plain(Heads::new(2, 1, 64).within(Some(17)), &[16, 17, 18, 200]),
            plain(Heads::new(2, 1, 16).within(Some(70)), &[600]),
            Self::Attention { heads: Heads::new(4, 2, 64).within(Some(40)), spans: shared.clone() },
            Self::CachedAttention { heads: Heads::new(4, 2, 64).within(Some(40)), spans: cached.clone() },
            Self::Attention { heads: Heads::new(4, 2, 64), spans: shared },
            Self::CachedAttention { heads: Heads::new(4, 2, 64), spans: cached },
        ]
    }

    pub fn run<B: Kernels, const REFERENCE: bool>(&self, inputs: &mut Inputs<B, REFERENCE>) -> Results {
        match *self {
            Self::Linear { tokens, width, parts, bias, dropout } => {
                linear(inputs, [tokens, width], parts, bias, dropout)
            }
            Self::Norm { shape, residual } => norm(inputs, shape, residual),
            Self::Rope { tokens, heads, pairs, norms } => rope(inputs, tokens, heads, pairs, norms),
            Self::Attention { heads, ref spans } => attention(inputs, heads, spans),
            Self::CachedAttention { heads, ref spans } => cached_attention(inputs, heads, spans),
            Self::Mixture(ref case) => case.run(inputs),
            Self::Hybrid(ref case) => case.run(inputs),
            Self::Generation(ref case) => case.run(inputs),
            Self::SmallUpdate { tokens } => small_update(inputs, tokens),
            Self::Family(ref case) => case.run(inputs),
            Self::Glu { shape, activation } => glu(inputs, shape, activation),
            Self::Plain { shape } => plain(inputs, shape),
            Self::LogProbs { shape, vocabulary, softening } => {
                log_probs(inputs, shape, vocabulary, softening)
            }
            Self::AdamW { count } => {
                [adamw(inputs, count), super::packed_moments::adamw_8bit(inputs, count)].concat()
            }
        }
    }
}

fn linear<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    [tokens, width]: [usize; 2],
    parts: &[(usize, usize)],
    bias: bool,
    dropout: bool,
) -> Results {
    // The gaps around the adapters belong to other layers, and must stay as they are.
    let (mut offset, bound) = (3, 2.0 / (width as f32).sqrt());
    let part = |&(outputs, rank): &(usize, usize)| {
        let mask = dropout.then(|| Dropout::new(0.25, &[inputs.next()]).from_row(11));
        let low_rank = (rank > 0).then(|| LowRank::new(offset, rank, 1.5).with_dropout(mask));
        offset += rank * (width + outputs) + 1;
        let weight = Weight::Dense(inputs.matrix([outputs, width], bound));
        Part::new(weight, bias.then(|| inputs.flat(outputs, 1.0))).with_low_rank(low_rank)
    };
    let parts = parts.iter().map(part).collect();
    let projection = Projection::new(parts, Some(inputs.flat(offset, 0.2)));
    let (x, dy) = (inputs.matrix([tokens, width], 1.0), inputs.matrix([tokens, projection.outputs()], 1.0));
    let mut gradients = inputs.flat(offset, 1.0);

    let forward = call!(project(x.clone(), &projection));
    let mut backward = |wants_input| {
        let (x, reduced, dy) = (x.clone(), forward.reduced.clone(), dy.clone());
        call!(project_backward(x, &projection, reduced, dy, &mut gradients, wants_input))
    };
    let dx: Vec<_> = [true, false].into_iter().filter_map(&mut backward).flat_map(to_floats).collect();
    vec![
        ("project", to_floats(forward.output)),
        ("project_backward", dx),
        ("project_backward", to_floats(gradients)),
    ]
}

/// An adapter that vanishes if the frozen product is rounded before it joins.
fn small_update<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    tokens: usize,
) -> Results {
    let SmallUpdate { weight, factors, ones } = SmallUpdate::new(inputs, tokens);
    let part = Part::new(weight, None).with_low_rank(Some(LowRank::new(0, 1, 1.0)));
    let (mut gradients, projection) = (factors.zeros_like(), Projection::new(vec![part], Some(factors)));

    let forward = call!(project(ones.clone(), &projection));
    let dx = call!(project_backward(ones.clone(), &projection, forward.reduced, ones, &mut gradients, true));
    let steps = |found| inputs.steps_above_one(found);
    vec![("project", steps(forward.output)), ("project_backward", steps(dx.expect("it was asked for")))]
}

fn norm<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    shape: [usize; 2],
    residual: bool,
) -> Results {
    let norm = Norm { weight: inputs.flat(shape[1], 2.0), epsilon: 0.1 };
    let [x, addend, d_normed, d_sum] = [(); 4].map(|()| inputs.matrix(shape, 2.0));
    let [sum, normed] = call!(rms_norm(x.clone(), residual.then_some(addend), &norm));
    let dx = call!(rms_norm_backward(x, &norm, d_normed, residual.then_some(d_sum)));
    vec![("rms_norm", to_floats(sum)), ("rms_norm", to_floats(normed)), ("rms_norm_backward", to_floats(dx))]
}

fn rope<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    tokens: usize,
    heads: Heads,
    pairs: usize,
    norms: bool,
) -> Results {
    let positions: Vec<u32> = (0..tokens).map(|_| (inputs.next() % 4096) as u32).collect();
    let frequencies: Vec<f32> = (0..pairs).map(|pair| 0.8f32.powi(pair as i32)).collect();
    let mut rotary = Rotary::new(&positions, &frequencies, &inputs.device);
    if norms {
        rotary = rotary.with_norms(inputs.flat(heads.size, 2.0), inputs.flat(heads.size, 2.0), 0.1);
    }
    let [qkv, dy] = [(); 2].map(|()| inputs.matrix([tokens, heads.width()], 2.0));
    let output = call!(rope(qkv.clone(), heads, &rotary));
    let dx = call!(rope_backward(norms.then_some(qkv), heads, &rotary, dy));
    vec![("rope", to_floats(output)), ("rope_backward", to_floats(dx))]
}

fn attention<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    heads: Heads,
    spans: &Spans,
) -> Results {
    let qkv = inputs.matrix([spans.tokens(), heads.width()], 2.0);
    let dy = inputs.matrix([spans.tokens(), heads.query_width()], 1.0);
    let attended = call!(attend(qkv.clone(), None, heads, spans));
    let d_qkv = call!(attend_backward(qkv, heads, spans, attended.clone(), dy));
    vec![
        ("attend", to_floats(attended.output)),
        ("attend", to_floats(attended.log_sum_exp)),
        ("attend_backward", to_floats(d_qkv)),
    ]
}

fn cached_attention<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    heads: Heads,
    spans: &Spans,
) -> Results {
    let qkv = inputs.matrix([spans.tokens(), heads.width()], 2.0);
    let mut cache = inputs.matrix([175, 2 * heads.key_width()], 2.0);
    call!(cache_keys(&mut cache, qkv.clone(), heads, spans));
    let attended = call!(attend(qkv, Some(&cache), heads, spans));
    vec![("cache_keys", to_floats(cache)), ("attend", to_floats(attended.output))]
}

/// In f32, as the layers use them. The CPU's own are the reference.
fn plain<B: Kernels, const REFERENCE: bool>(inputs: &mut Inputs<B, REFERENCE>, shape: [usize; 2]) -> Results {
    let [a, b] = [(); 2].map(|()| inputs.flat(shape[0] * shape[1], 1.0).reshape(shape));
    let sums = [0, 1].map(|axis| ("sum", to_floats(B::sum_along(a.clone(), axis))));
    let whole = ("sum", to_floats(B::sum(a.clone().abs().flatten(0, 1))));
    [&sums[..], &[whole, ("multiply", to_floats(B::multiply(a, b.transpose())))]].concat()
}

fn adamw<B: Kernels, const REFERENCE: bool>(inputs: &mut Inputs<B, REFERENCE>, count: usize) -> Results {
    let [mut parameters, gradients, first, root] = [(); 4].map(|()| inputs.flat(count, 1.0));
    // Sizes from 1 down to 1e-10, on both sides of epsilon.
    let sizes = inputs.cycle(count, 1, &[1.0, 1e-2, 1e-4, 1e-6, 1e-7, 1e-8, 1e-10]);
    let mut gradients = gradients * sizes.clone();
    let mut moments =
        Moments { first: first * sizes.clone(), second: (root.square() + 0.01) * sizes.square() };
    let mut settings = AdamW::new(3, 0.5);
    (settings.weight_decay, settings.gradient_scale) = (0.1, 0.7);
    let squares = call!(sum_of_squares(&gradients));
    call!(adamw(&mut parameters, &mut gradients, &mut moments, &settings));
    let updated: [Tensor<B, 1>; 4] = [parameters, gradients, moments.first, moments.second];
    let mut results = vec![("sum_of_squares", to_floats(squares))];
    results.extend(updated.map(|buffer| ("adamw", to_floats(buffer))));
    results
}
