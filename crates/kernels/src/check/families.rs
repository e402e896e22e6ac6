//! Cases for what only a few families have.

use super::inputs::{Inputs, Results};
use super::rowwise::{glu, log_probs};
use crate::{Activation, Heads, Kernels, ShortConv, Softening, Span, Spans, reference, to_floats};

const CLAMPED: Activation = Activation::ClampedSilu { slope: 1.702, limit: 4.0 };

#[derive(Debug)]
pub(super) enum Case {
    Glu { shape: [usize; 2], activation: Activation },
    CappedLogProbs { shape: [usize; 2], vocabulary: usize },
    Sinks { heads: Heads, tokens: usize },
    ShortConv { channels: usize, taps: usize },
}

impl Case {
    pub fn typical() -> Vec<Self> {
        vec![
            Self::Glu { shape: [3, 256], activation: Activation::GeluTanh },
            Self::Glu { shape: [3, 256], activation: CLAMPED },
            Self::CappedLogProbs { shape: [5, 64], vocabulary: 512 },
            Self::Sinks { heads: Heads::new(4, 2, 64).within(Some(8)), tokens: 19 },
            Self::ShortConv { channels: 128, taps: 3 },
        ]
    }

    pub fn edges() -> Vec<Self> {
        vec![
            Self::Glu { shape: [2, 17], activation: Activation::GeluTanh },
            Self::Glu { shape: [2, 17], activation: CLAMPED },
            Self::Glu { shape: [1, 18], activation: CLAMPED },
            Self::CappedLogProbs { shape: [3, 16], vocabulary: 1537 },
            Self::Sinks { heads: Heads::new(1, 1, 2), tokens: 1 },
            Self::ShortConv { channels: 17, taps: 5 },
        ]
    }

    pub fn run<B: Kernels, const REFERENCE: bool>(&self, inputs: &mut Inputs<B, REFERENCE>) -> Results {
        match *self {
            Self::Glu { shape, activation } => glu(inputs, shape, activation),
            Self::CappedLogProbs { shape, vocabulary } => {
                log_probs(inputs, shape, vocabulary, Softening { temperature: 0.9, cap: Some(3.0) })
            }
            Self::Sinks { heads, tokens } => sinks(inputs, heads, tokens),
            Self::ShortConv { channels, taps } => short_conv(inputs, channels, taps),
        }
    }
}

/// After attention with a cache too, whose log-denominators nothing else reads.
fn sinks<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    heads: Heads,
    tokens: usize,
) -> Results {
    let (sinks, cache) =
        (inputs.flat(heads.queries, 4.0), inputs.matrix([tokens, 2 * heads.key_width()], 2.0));
    let whole = (None, Spans::from_lengths([tokens]));
    let newest = (Some(&cache), Spans::new(vec![Span::cached(0..1, 0..tokens)]));
    let run = |(cache, spans): (_, Spans)| {
        let qkv = inputs.matrix([spans.tokens(), heads.width()], 2.0);
        let attended = call!(add_sinks(call!(attend(qkv, cache, heads, &spans)), &sinks));
        [attended.output, attended.log_sum_exp].map(|result| ("add_sinks", to_floats(result)))
    };
    [whole, newest].into_iter().flat_map(run).collect()
}

fn short_conv<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    channels: usize,
    taps: usize,
) -> Results {
    let spans =
        [Span::new(0..6), Span::new(6..7).after(0..6), Span::new(7..11).after(0..6), Span::new(11..13)];
    let taps = inputs.flat(taps * channels, 1.0).reshape([taps, channels]);
    let conv = ShortConv::new(taps, &Spans::new(spans.into()).previous_rows());
    let (x, dy) = (inputs.matrix([13, 3 * channels], 2.0), inputs.matrix([13, channels], 1.0));
    let output = call!(short_conv(x.clone(), &conv));
    let dx = call!(short_conv_backward(x, &conv, dy));
    vec![("short_conv", to_floats(output)), ("short_conv_backward", to_floats(dx))]
}
