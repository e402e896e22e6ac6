//! Cases for what only generation does: drawing tokens, and replaying a pass.

use burn::tensor::DType;

use super::attempt;
use super::inputs::{Inputs, Results};
use crate::{
    DecodingPass, Draw, Heads, Kernels, Part, Projection, Replays, Rotary, Sampler, Span, Spans, Weight,
    floats, reference, to_floats,
};

#[derive(Debug)]
pub(super) enum Case {
    Draw {
        vocabulary: usize,
    },
    /// Tokens in turn, for sequences that share a prompt.
    Replay,
}

impl Case {
    pub fn typical() -> Vec<Self> {
        vec![Self::Draw { vocabulary: 2500 }, Self::Replay]
    }

    pub fn edges() -> Vec<Self> {
        [1, 33, 1025].map(|vocabulary| Self::Draw { vocabulary }).into()
    }

    pub fn run<B: Kernels, const REFERENCE: bool>(&self, inputs: &mut Inputs<B, REFERENCE>) -> Results {
        match *self {
            Self::Draw { vocabulary } => draw(inputs, vocabulary),
            Self::Replay => vec![("replay", attempt("replay", || replay(inputs)))],
        }
    }
}

fn draw<B: Kernels, const REFERENCE: bool>(inputs: &mut Inputs<B, REFERENCE>, vocabulary: usize) -> Results {
    // Few distinct values, as 16-bit logits have, so that every filter's limit falls among ties.
    let mut values: Vec<f32> =
        (0..3 * vocabulary).map(|_| (inputs.next() % 160) as f32 / 8.0 - 12.0).collect();
    values[3 * vocabulary - 1] = f32::NAN;
    let logits = floats::<B, 2>(values, [3, vocabulary], DType::F32, &inputs.device);
    let filters = [
        (0.0, 0, 1.0, 0.0),
        (1.0, 0, 1.0, 0.0),
        (3.0, 40, 1.0, 0.0),
        (0.7, 0, 0.9, 0.0),
        (2.0, 0, 1.0, 0.3),
        (4.0, 700, 0.5, 0.05),
        (4.0, 0, 0.95, 0.5),
        (1.0, 1, 1e-9, 1.0),
    ];
    let mut draws = Vec::new();
    for (index, (temperature, top_k, top_p, min_p)) in filters.into_iter().enumerate() {
        let uniform = (inputs.next() >> 11) as f64 / (1u64 << 53) as f64;
        draws.push(Draw { row: index % 2, sampler: Sampler { temperature, top_k, top_p, min_p }, uniform });
    }
    draws.push(Draw { row: 2, ..draws[1] });
    let drawn = call!(draw(logits, &draws));
    // A token's bits, so that a neighbouring token is as wrong as any.
    let bits = |token: u32| (0..32).map(move |bit| (token >> bit & 1) as f32);
    let tokens = drawn.iter().flat_map(|drawn| bits(drawn.map_or(u32::MAX, |drawn| drawn.token)));
    vec![("draw", tokens.collect()), ("draw", drawn.iter().flatten().map(|drawn| drawn.log_prob).collect())]
}

fn replay<B: Kernels, const REFERENCE: bool>(inputs: &mut Inputs<B, REFERENCE>) -> Vec<f32> {
    const ROWS: usize = 200;
    let heads = Heads::new(2, 1, 128);
    let weight = Weight::Dense(inputs.matrix([heads.width(), 64], 0.4));
    let projection = Projection::new(vec![Part::new(weight, None)], None);
    let frequencies: Vec<f32> = (0..64).map(|pair| 0.8f32.powi(pair)).collect();
    let (mut cache, mut replays) =
        (inputs.matrix([ROWS, 2 * heads.key_width()], 2.0) * 1.0, Replays::default());
    let mut token = |count: usize| {
        // The last sequence's keys pass the end of a tile.
        let own = [70..71 + count, 90..91 + count, 110..171 + count];
        let spans = (0..).zip(own).map(|(row, keys)| Span::cached(row..row + 1, keys).after(0..70));
        let (spans, embedded) = (Spans::new(spans.collect()), inputs.matrix([3, 64], 1.0) * 1.0);
        let rotary = [Rotary::new(&spans.positions(), &frequencies, &inputs.device)];
        let pass = DecodingPass {
            embedded: &embedded,
            rotary: &rotary,
            spans: &spans,
            cache_rows: ROWS,
            factors: None,
        };
        let mut run = || {
            let qkv = call!(rope(call!(project(embedded.clone(), &projection)).output, heads, &rotary[0]));
            call!(cache_keys(&mut cache, qkv.clone(), heads, &spans));
            call!(attend(qkv, Some(&cache), heads, &spans)).output
        };
        B::replayed(&mut replays, &pass, &mut run)
    };
    // All are read at the end, so that a later pass must leave an earlier one's result alone.
    let outputs: Vec<_> = (0..6).map(&mut token).collect();
    outputs.into_iter().flat_map(to_floats).collect()
}
