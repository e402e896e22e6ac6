//! Routing on the card. The host never learns which experts were chosen, so it never waits.

use std::sync::{Arc, OnceLock};

use burn::tensor::{DType, Int, Tensor, TensorPrimitive};
use burn_cubecl::CubeRuntime;

use super::{Card, Grid, Module};
use crate::balance::DeviceSums;
use crate::cube::Gpu;
use crate::cube::matrix::{Matrix, bucket};
use crate::routing::{Choices, DeviceChoices};
use crate::{Balance, Blend, Router, Routing, floats};

const THREADS: usize = 512;
/// The tokens of a block that chooses or sorts.
const TOKENS: usize = 64;
/// A warp holds a token's probabilities in its registers.
const MOST_EXPERTS: usize = 512;

fn module(card: &Card, Router { experts, active, renormalised }: Router) -> Module<'_> {
    let constants =
        [("EXPERTS", experts), ("ACTIVE", active), ("RENORMALISED", renormalised.into()), ("TOKENS", TOKENS)];
    card.module("routing", &[include_str!("routing.cu")], &constants)
}

fn grid(blocks: usize, shared_words: usize) -> Grid {
    Grid { blocks: [blocks, 1, 1], threads: THREADS, shared_bytes: 4 * shared_words }
}

/// A list of integers as a kernel's operand.
pub(super) fn list<R: CubeRuntime>(list: &Tensor<Gpu<R>, 1, Int>) -> Matrix<R> {
    Matrix::from_primitive(list.clone().into_primitive())
}

pub(in crate::cube) fn route<R: CubeRuntime>(
    logits: &Tensor<Gpu<R>, 2>,
    router: Router,
) -> Option<Routing<Gpu<R>>> {
    let (logits, Router { experts, active, .. }) = (Matrix::new(logits.clone()), router);
    let card = Card::of(&logits).filter(|_| experts <= MOST_EXPERTS)?;
    assert_eq!(logits.columns(), experts, "a router's logits");
    let (tokens, blocks, module) = (logits.rows(), logits.rows().div_ceil(TOKENS), module(&card, router));
    let [chosen, weights, rows, row_tokens] = [DType::I32, DType::F32, DType::I32, DType::I32].map(|dtype| {
        let room = logits.empty([bucket(tokens), active], dtype);
        room.over(room.0.handle.clone(), [1, tokens * active], dtype)
    });
    let probabilities = logits.empty_bucket([tokens, experts], DType::F32);
    let (counts, starts) =
        (logits.empty_bucket([blocks, experts], DType::I32), logits.empty([1, experts + 1], DType::I32));

    let inputs = [logits.pointer(), logits.stride().into(), tokens.into()];
    let outputs = [&probabilities, &chosen, &weights, &counts].map(Matrix::pointer);
    // SAFETY: every output was just sized for these tokens and experts.
    unsafe { module.launch("route_choose", grid(blocks, TOKENS * active), [&inputs[..], &outputs].concat()) };
    let inputs = [chosen.pointer(), counts.pointer(), tokens.into()];
    let outputs = [&rows, &row_tokens, &starts].map(Matrix::pointer);
    // SAFETY: so were these, and the first kernel chooses real experts whatever the logits are.
    unsafe {
        module.launch("route_sort", grid(blocks, TOKENS * active + 2 * experts), [inputs, outputs].concat())
    };

    let [chosen, rows, tokens, starts] =
        [chosen, rows, row_tokens, starts].map(|list| Tensor::from_primitive(list.into_flat()));
    let (logits, probabilities) = (logits.into_tensor(), probabilities.into_tensor());
    let choices = DeviceChoices { logits, probabilities, chosen, starts, groups: OnceLock::new() };
    let blend = Blend {
        rows,
        weights: Some(Tensor::from_primitive(TensorPrimitive::Float(weights.into_flat()))),
        per_token: active,
    };
    Some(Routing {
        router,
        first_token: 0,
        scales: None,
        blend,
        tokens,
        choices: Arc::new(Choices::Device(choices)),
    })
}

/// A routing's choices and their card, if [`route`] made it.
pub(super) fn on_card<R: CubeRuntime>(routing: &Routing<Gpu<R>>) -> Option<(&DeviceChoices<Gpu<R>>, Card)> {
    let Choices::Device(choices) = &*routing.choices else { return None };
    Some((choices, Card::of(&Matrix::new(choices.logits.clone()))?))
}

pub(in crate::cube) fn add_loads<R: CubeRuntime>(
    balance: &mut Balance<Gpu<R>>,
    routing: &Routing<Gpu<R>>,
) -> Option<()> {
    let ((choices, card), experts) = (on_card(routing)?, routing.router.experts);
    balance.count(routing);
    let DeviceSums { repeats, sums } = balance.on_device.get_or_insert_with(|| {
        let upload = |values: Vec<f32>| {
            let count = values.len();
            floats(values, [count], DType::F32, &choices.logits.device())
        };
        let repeats = upload(balance.repeats.iter().map(|repeats| *repeats as f32).collect());
        DeviceSums { repeats, sums: upload(vec![0.0; 2 * experts]) }
    });
    let arguments = vec![
        Matrix::new(choices.probabilities.clone()).pointer(),
        list(&routing.tokens).pointer(),
        list(&choices.starts).pointer(),
        routing.blend.tokens().into(),
        Matrix::new(repeats.clone()).pointer(),
        routing.first_token.into(),
        Matrix::new(sums.clone()).pointer(),
    ];
    // SAFETY: `count` has checked that the balance has these tokens and experts. Nothing else holds its sums.
    unsafe {
        module(&card, routing.router).launch("route_balance", grid(experts, 2 * THREADS / 32), arguments)
    };
    Some(())
}

pub(in crate::cube) fn backward<R: CubeRuntime>(
    routing: &Routing<Gpu<R>>,
    d_weights: &Tensor<Gpu<R>, 2>,
    balance: Option<&Balance<Gpu<R>>>,
) -> Option<Tensor<Gpu<R>, 2>> {
    let ((choices, card), tokens, router) = (on_card(routing)?, routing.blend.tokens(), routing.router);
    let d_weights = Matrix::new(d_weights.clone()).expect([tokens, router.active], DType::F32);
    let d_logits = Matrix::new(choices.logits.clone()).empty_rows(router.experts);
    let sums = balance.map(|balance| {
        assert_eq!(balance.repeats_of(routing).len(), tokens);
        balance.on_device.as_ref().expect("the balance has this routing")
    });
    let arguments = vec![
        Matrix::new(choices.probabilities.clone()).pointer(),
        list(&choices.chosen).pointer(),
        Matrix::new(routing.blend.all_weights()).pointer(),
        d_weights.pointer(),
        d_weights.stride().into(),
        tokens.into(),
        sums.map(|sums| Matrix::new(sums.sums.clone()).pointer()).into(),
        sums.map(|sums| Matrix::new(sums.repeats.clone()).pointer()).into(),
        routing.first_token.into(),
        balance.map_or(0.0, |balance| balance.gradient_scale() as f32).into(),
        d_logits.pointer(),
    ];
    // SAFETY: the gradient and the balance were just checked, and `route` sized the rest.
    unsafe {
        module(&card, router).launch("route_backward", grid(tokens.div_ceil(THREADS / 32), 0), arguments)
    };
    Some(d_logits.into_tensor())
}
