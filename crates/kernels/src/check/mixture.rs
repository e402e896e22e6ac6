//! Cases for a mixture's router, its experts, and the gate of a shared one. Some attention has that gate too.

use std::panic::{AssertUnwindSafe, catch_unwind};

use burn::tensor::{DType, Tensor};

use super::Outcome;
use super::inputs::{Inputs, Results, SmallUpdate};
use crate::tensors::to_indices;
use crate::{
    Balance, Cpu, ExpertProjection, InputRows, Kernels, LowRank, Router, Routing, Span, Spans, Weight,
    reference, to_floats,
};

#[derive(Debug)]
pub(super) enum Case {
    Route { tokens: usize, router: Router },
    Experts { dims: [usize; 2], work: ExpertWork },
    SmallUpdate,
    Gate { shape: [usize; 2], per_row: bool },
}

/// What a case asks of some experts.
#[derive(Debug, Clone, Copy)]
pub struct ExpertWork {
    /// Each expert's tokens. A token goes to one of them.
    pub loads: &'static [usize],
    /// What the input has a row for.
    pub input: InputRows,
    /// Where the adapters start in their buffer.
    pub offset: usize,
    /// Their rank, or 0 for none.
    pub rank: usize,
}

impl ExpertWork {
    /// As in training. The last tiles are of each height, and one expert is idle.
    pub const MANY: Self = Self { loads: &[129, 0, 33, 65], input: InputRows::Tokens, offset: 8, rank: 32 };
    /// As in generation.
    pub const FEW: Self = Self { loads: &[1, 17, 0, 0, 2], input: InputRows::Sorted, offset: 0, rank: 16 };
    /// Just under, at and over tiles, with adapters that are neither aligned nor of a round rank.
    pub const EDGES: Self =
        Self { loads: &[0, 32, 64, 96, 97, 127, 128, 0], input: InputRows::Sorted, offset: 3, rank: 35 };
}

impl Case {
    pub fn typical() -> Vec<Self> {
        vec![
            Self::Route { tokens: 70, router: Router::new(128, 8, true) },
            Self::Experts { dims: [136, 192], work: ExpertWork::MANY },
            Self::Experts { dims: [136, 320], work: ExpertWork::FEW },
            Self::Gate { shape: [3, 2560], per_row: true },
            Self::Gate { shape: [3, 2560], per_row: false },
        ]
    }

    pub fn edges() -> Vec<Self> {
        let route = |tokens, experts, active, renormalised| Self::Route {
            tokens,
            router: Router::new(experts, active, renormalised),
        };
        const SPARSE: [usize; 70] = {
            let mut loads = [0; 70];
            (loads[2], loads[3], loads[40], loads[69]) = (16, 1, 33, 15);
            loads
        };
        vec![
            route(1, 1, 1, false),
            route(64, 5, 2, false),
            route(129, 33, 33, true),
            route(3, 512, 10, true),
            route(2, 513, 1, false),
            Self::Experts { dims: [8, 72], work: ExpertWork::EDGES },
            Self::Experts { dims: [24, 8], work: ExpertWork { loads: &SPARSE, rank: 0, ..ExpertWork::FEW } },
            Self::Experts { dims: [5, 17], work: ExpertWork::FEW },
            Self::SmallUpdate,
            Self::Gate { shape: [1, 1], per_row: true },
            Self::Gate { shape: [5, 17], per_row: true },
            Self::Gate { shape: [70, 18], per_row: false },
        ]
    }

    pub fn run<B: Kernels, const REFERENCE: bool>(&self, inputs: &mut Inputs<B, REFERENCE>) -> Results {
        match *self {
            Self::Route { tokens, router } => route(inputs, tokens, router),
            Self::SmallUpdate => small_update(inputs),
            Self::Gate { shape, per_row } => gate(inputs, shape, per_row),
            Self::Experts { dims, work } => {
                // A loaded weight has no padding after its rows.
                let mut matrix = || {
                    Weight::Dense(Tensor::from_data(
                        inputs.matrix(dims, 0.2).into_data(),
                        (&inputs.device, inputs.dtype()),
                    ))
                };
                let matrices = work.loads.iter().map(|_| matrix()).collect();
                experts(inputs, matrices, work)
            }
        }
    }
}

/// Holds the experts' products with packed `matrices` on `device` to those with the same matrices `decoded` on the CPU.
/// It fails if it panics.
pub fn packed_experts<B: Kernels>(
    matrices: impl FnOnce() -> Vec<Weight<B>>,
    decoded: Vec<Weight<Cpu>>,
    work: ExpertWork,
    device: &B::Device,
    dtype: DType,
) -> Vec<Outcome> {
    let case = format!("packed {:?}, {work:?}", decoded[0].dims());
    let run = || experts::<B, false>(&mut Inputs::new(0, device.clone(), dtype), matrices(), work);
    let found = catch_unwind(AssertUnwindSafe(run)).unwrap_or_default();
    let expected = experts::<Cpu, true>(&mut Inputs::new(0, Default::default(), dtype), decoded, work);
    let compare = |(index, (kernel, expected)): (usize, (_, Vec<f32>))| {
        let found = found.get(index).map_or(&[][..], |(_, found)| found);
        Outcome::compare(kernel, case.clone(), found, &expected, dtype)
    };
    expected.into_iter().enumerate().map(compare).collect()
}

/// Quarters are exact in every type, and often tie.
fn logits<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    shape: [usize; 2],
) -> Tensor<B, 2> {
    let logit = |index: usize| (inputs.next() % 16 + (index % shape[1] % 3) as u64) as f32 / 4.0 - 2.0;
    let values = (0..shape[0] * shape[1]).map(logit).collect();
    inputs.exactly(values, shape)
}

fn route<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    tokens: usize,
    router: Router,
) -> Results {
    // Two layers, of which one starts later, in a batch whose first tokens count twice.
    let (prefix, end) = (tokens.div_ceil(2), tokens + 2);
    let spans = [
        Span::new(0..prefix),
        Span::new(prefix..end - 1).after(0..prefix),
        Span::new(end - 1..end).after(0..prefix),
    ];
    let mut balance = Balance::new(&Spans::new(spans.into()), router.experts);
    let [_, routing] = [0, 2].map(|first| {
        let routing = call!(route(logits(inputs, [tokens, router.experts]), router)).starting_at(first);
        call!(add_loads(&mut balance, &routing));
        routing
    });
    let d_weights = inputs.flat(tokens * router.active, 4.0).reshape([tokens, router.active]);
    let d_logits = call!(route_backward(&routing, d_weights.clone(), None));
    balance.weight = 16.0 * tokens as f64;
    let d_balanced = call!(route_backward(&routing, d_weights.zeros_like(), Some(&balance)));

    // Scrambled, so that being one place off is a large error.
    let scrambled = |values: Vec<u32>| {
        values.iter().map(|value| (value.wrapping_mul(0x9e37_79b9) >> 16) as f32).collect()
    };
    let ends = routing.groups().iter().map(|group| group.end as u32).collect();
    let Routing { blend, tokens, .. } = routing;
    let [rows, tokens] = [blend.rows.clone(), tokens].map(to_indices);
    let values = [blend.all_weights().unsqueeze(), d_logits, d_balanced].map(to_floats);
    let results = [ends, rows, tokens]
        .map(scrambled)
        .into_iter()
        .chain(values)
        .chain([vec![balance.loss().read() as f32]]);
    results.map(|result| ("route", result)).collect()
}

fn experts<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    matrices: Vec<Weight<B>>,
    ExpertWork { loads, input, offset, rank }: ExpertWork,
) -> Results {
    let mut chosen: Vec<usize> =
        loads.iter().enumerate().flat_map(|(expert, load)| vec![expert; *load]).collect();
    chosen.sort_by_cached_key(|_| inputs.next());
    let one_hot =
        chosen.iter().flat_map(|chosen| (0..loads.len()).map(move |expert| f32::from(expert == *chosen)));
    let logits = inputs.exactly(one_hot.collect(), [chosen.len(), loads.len()]);
    let routing = call!(route(logits, Router::new(loads.len(), 1, true)));

    let [outputs, width] = matrices[0].dims();
    let length = offset + loads.len() * rank * (outputs + width) + 1;
    let mut projection = ExpertProjection::new(B::experts(matrices, &inputs.device), routing, input);
    if rank > 0 {
        projection = projection.with_adapters(LowRank::new(offset, rank, 0.7), inputs.flat(length, 0.2));
    }
    let (x, dy) = (inputs.matrix([chosen.len(), width], 1.0), inputs.matrix([chosen.len(), outputs], 1.0));
    let (projected, mut gradients) =
        (call!(project_experts(x.clone(), &projection)), inputs.flat(length, 4.0));
    let dx = call!(project_experts_backward(x, &projection, projected.reduced, dy, &mut gradients));
    [projected.output, dx, gradients.unsqueeze()].map(|result| ("project_experts", to_floats(result))).into()
}

/// An adapter that vanishes if the frozen product is rounded before it joins.
fn small_update<B: Kernels, const REFERENCE: bool>(inputs: &mut Inputs<B, REFERENCE>) -> Results {
    let update = SmallUpdate::new(inputs, 3);
    let routing = call!(route(inputs.exactly(vec![0.0; 3], [3, 1]), Router::new(1, 1, true)));
    let projection =
        ExpertProjection::new(B::experts(vec![update.weight], &inputs.device), routing, InputRows::Sorted);
    let (mut gradients, ones) = (update.factors.zeros_like(), update.ones);
    let projection = projection.with_adapters(LowRank::new(0, 1, 1.0), update.factors);
    let forward = call!(project_experts(ones.clone(), &projection));
    let dx =
        call!(project_experts_backward(ones.clone(), &projection, forward.reduced, ones, &mut gradients));
    [forward.output, dx].map(|found| ("project_experts", inputs.steps_above_one(found))).into()
}

fn gate<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    shape: [usize; 2],
    per_row: bool,
) -> Results {
    let (x, dy) = (inputs.matrix(shape, 2.0), inputs.matrix(shape, 2.0));
    let logits = inputs.matrix([shape[0], if per_row { 1 } else { shape[1] }], 4.0);
    let output = call!(gate(x.clone(), logits.clone()));
    let [dx, d_logits] = call!(gate_backward(x, logits, dy)).map(to_floats);
    vec![("gate", to_floats(output)), ("gate_backward", dx), ("gate_backward", d_logits)]
}
