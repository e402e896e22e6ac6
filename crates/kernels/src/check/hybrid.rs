//! Cases for the kernels of hybrid models and of mixtures.

use super::inputs::{Inputs, Results};
use crate::{Blend, DeltaHeads, DeltaNet, DeltaState, Kernels, Norm, Span, Spans, reference, to_floats};

/// What is hard about a delta-rule layer's numbers.
#[derive(Debug, Clone, Copy)]
pub(super) enum Numbers {
    Plain,
    /// A chunk's decay is far below the smallest f32.
    StrongDecay,
    /// Four keys take turns and little decays, so that each write mostly undoes earlier ones.
    RepeatedKeys,
    /// Small reads under gradients as large as loss scaling makes them: the norm's gradient is past f16's range.
    ScaledLoss,
}

#[derive(Debug)]
pub(super) enum Case {
    Delta { heads: DeltaHeads, spans: Spans, numbers: Numbers },
    CachedDelta { heads: DeltaHeads, spans: Spans },
    Blend { shape: [usize; 2], per_token: usize },
}

impl Case {
    pub fn typical() -> Vec<Self> {
        let heads = DeltaHeads::new([1, 128], [2, 128], 4);
        let shared = vec![Span::new(0..66), Span::new(66..70).after(0..66), Span::new(70..72).after(0..66)];
        vec![
            Self::Delta { heads, spans: Spans::new(shared), numbers: Numbers::Plain },
            // A prompt and single tokens may have kernels of their own.
            Self::CachedDelta { heads, spans: Spans::from_lengths([1, 33, 2]) },
            Self::CachedDelta { heads, spans: Spans::from_lengths([3, 1, 1]) },
            Self::Blend { shape: [33, 576], per_token: 8 },
        ]
    }

    pub fn edges() -> Vec<Self> {
        let delta = |heads, lengths: &[usize], numbers| Self::Delta {
            heads,
            spans: Spans::from_lengths(lengths.to_vec()),
            numbers,
        };
        let plain = |heads, lengths| delta(heads, lengths, Numbers::Plain);
        let [published, grouped] = [1, 2].map(|keys| DeltaHeads::new([keys, 128], [2 * keys, 128], 4));
        let odd = DeltaHeads::new([2, 17], [6, 15], 4);
        let shared = Spans::new(vec![
            Span::new(0..2),
            Span::new(2..4).after(0..2),
            Span::new(4..54),
            Span::new(54..55).after(4..54),
            Span::new(55..105).after(4..54),
            Span::new(105..112).after(4..20),
        ]);
        vec![
            plain(DeltaHeads::new([1, 1], [1, 1], 2), &[1]),
            plain(DeltaHeads::new([2, 16], [2, 32], 4), &[47, 48, 49, 1, 63, 64, 129]),
            plain(published, &[63, 64, 1, 65]),
            delta(published, &[70], Numbers::StrongDecay),
            delta(published, &[132], Numbers::RepeatedKeys),
            delta(published, &[20], Numbers::ScaledLoss),
            Self::Delta { heads: odd, spans: shared.clone(), numbers: Numbers::Plain },
            Self::Delta { heads: grouped, spans: shared, numbers: Numbers::Plain },
            Self::CachedDelta { heads: grouped, spans: Spans::from_lengths([2, 65, 1]) },
            Self::CachedDelta { heads: odd, spans: Spans::from_lengths([1, 49, 2]) },
            Self::Blend { shape: [1, 1], per_token: 1 },
            Self::Blend { shape: [5, 17], per_token: 3 },
        ]
    }

    pub fn run<B: Kernels, const REFERENCE: bool>(&self, inputs: &mut Inputs<B, REFERENCE>) -> Results {
        match self {
            Self::Delta { heads, spans, numbers } => delta(inputs, *heads, spans, *numbers),
            Self::CachedDelta { heads, spans } => cached_delta(inputs, *heads, spans),
            Self::Blend { shape, per_token } => blend(inputs, *shape, *per_token),
        }
    }
}

/// Some heads remember across many chunks, and some forget within a few tokens.
fn net<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    heads: DeltaHeads,
) -> DeltaNet<B> {
    DeltaNet {
        heads,
        convolution: inputs.flat(heads.taps * heads.channels(), 1.0).reshape([heads.taps, heads.channels()]),
        decay_rates: (inputs.flat(heads.values, 4.0) - 2.0).exp(),
        decay_biases: inputs.flat(heads.values, 1.0),
        norm: Norm { weight: inputs.flat(heads.value_size, 2.0), epsilon: 1e-3 },
    }
}

fn delta<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    heads: DeltaHeads,
    spans: &Spans,
    numbers: Numbers,
) -> Results {
    let (mut net, mut x) = (net(inputs, heads), inputs.matrix([spans.tokens(), heads.width()], 2.0));
    let mut dy = inputs.matrix([spans.tokens(), heads.value_width()], 1.0);
    match numbers {
        Numbers::Plain => {}
        Numbers::StrongDecay => net.decay_rates = inputs.cycle(heads.values, 1, &[4.0, 100.0]),
        Numbers::RepeatedKeys => {
            let [_, keys, ..] = heads.sections();
            let first = x.clone().slice([0..4, keys.clone()]);
            x = x.slice_assign([0..spans.tokens(), keys], first.repeat_dim(0, spans.tokens() / 4));
            net.decay_rates = inputs.cycle(heads.values, 1, &[0.001, 0.05]);
        }
        Numbers::ScaledLoss => {
            (net.convolution, net.norm.epsilon) = (net.convolution / 32.0, 1e-6);
            dy = dy * 1024.0;
        }
    }
    let mut results = vec![("delta_net", to_floats(call!(delta_net(x.clone(), &net, spans))))];
    // Section by section, so that large gradients cannot hide a fault in small ones.
    let dx = call!(delta_net_backward(x, &net, spans, dy));
    let section =
        |columns: std::ops::Range<usize>| to_floats(dx.clone().narrow(1, columns.start, columns.len()));
    results.extend(heads.sections().map(|columns| ("delta_net_backward", section(columns))));
    results
}

fn cached_delta<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    heads: DeltaHeads,
    spans: &Spans,
) -> Results {
    let (net, x) = (net(inputs, heads), inputs.matrix([spans.tokens(), heads.width()], 2.0));
    let [memory, recent] = heads.state_widths().map(|width| inputs.flat(4 * width, 1.0).reshape([4, width]));
    let mut state = DeltaState { memory, recent };
    let output = call!(delta_net_cached(x, &net, spans, &mut state, &[3, 0, 2]));
    [output, state.memory, state.recent].map(|result| ("delta_net_cached", to_floats(result))).into()
}

fn blend<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    [tokens, width]: [usize; 2],
    per_token: usize,
) -> Results {
    let mut order: Vec<u32> = (0..(tokens * per_token) as u32).collect();
    order.sort_by_cached_key(|_| inputs.next());
    let blend = Blend::new(&order, &to_floats(inputs.flat(order.len(), 1.0)), per_token, &inputs.device);
    let (rows, dy) = (inputs.matrix([order.len(), width], 1.0), inputs.matrix([tokens, width], 1.0));
    let output = call!(blend(rows.clone(), &blend));
    let [d_rows, d_weights] = call!(blend_backward(rows, &blend, dy));
    vec![
        ("blend", to_floats(output)),
        ("blend_backward", to_floats(d_rows)),
        ("blend_backward", to_floats(d_weights)),
    ]
}
