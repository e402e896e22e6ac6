//! Routing on the host. A GPU waits for it.

use std::sync::Arc;

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use crate::routing::{Choices, HostChoices};
use crate::{Balance, Blend, Router, Routing, floats, indices, to_floats};

/// See [`Kernels::route`](crate::Kernels::route).
pub fn route<B: Backend>(logits: Tensor<B, 2>, router: Router) -> Routing<B> {
    assert_eq!(logits.dims()[1], router.experts, "a router's logits");
    let (dtype, device, mut probabilities) = (logits.dtype(), logits.device(), to_floats(logits));
    let (mut chosen, mut weights, mut order) = (Vec::new(), Vec::new(), Vec::new());
    for row in probabilities.chunks_mut(router.experts) {
        let largest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        row.iter_mut().for_each(|value| *value = (*value - largest).exp());
        let total: f32 = row.iter().sum();
        row.iter_mut().for_each(|value| *value /= total);

        let likelier = |a: &usize, b: &usize| row[*b].total_cmp(&row[*a]).then(a.cmp(b));
        order.clear();
        order.extend(0..router.experts);
        order.select_nth_unstable_by(router.active - 1, likelier);
        let best = &mut order[..router.active];
        best.sort_unstable_by(likelier);
        let share: f32 = if router.renormalised { best.iter().map(|expert| row[*expert]).sum() } else { 1.0 };
        weights.extend(best.iter().map(|expert| row[*expert] / share));
        chosen.extend_from_slice(best);
    }

    let (mut counts, mut end) = (vec![0; router.experts], 0);
    chosen.iter().for_each(|expert| counts[*expert] += 1);
    let mut groups = Vec::new();
    for count in counts {
        groups.push(end..end);
        end += count;
    }
    let (mut rows, mut tokens) = (Vec::new(), vec![0; chosen.len()]);
    for (entry, expert) in chosen.iter().enumerate() {
        rows.push(groups[*expert].end as u32);
        tokens[groups[*expert].end] = (entry / router.active) as u32;
        groups[*expert].end += 1;
    }
    Routing {
        router,
        first_token: 0,
        scales: None,
        blend: Blend::new(&rows, &weights, router.active, &device),
        tokens: indices(&tokens, &device),
        choices: Arc::new(Choices::Host(HostChoices { dtype, probabilities, chosen, weights, groups })),
    }
}

fn choices<B: Backend>(routing: &Routing<B>) -> &HostChoices {
    let Choices::Host(choices) = &*routing.choices else { panic!("the routing is not the reference's") };
    choices
}

/// Each token's probabilities and its choices.
fn by_token<B: Backend>(routing: &Routing<B>) -> impl Iterator<Item = (&[f32], &[usize])> {
    let (choices, router) = (choices(routing), routing.router);
    choices.probabilities.chunks(router.experts).zip(choices.chosen.chunks(router.active))
}

/// See [`Kernels::add_loads`](crate::Kernels::add_loads). The routing must be [`route`]'s.
pub fn add_loads<B: Backend>(balance: &mut Balance<B>, routing: &Routing<B>) {
    balance.count(routing);
    for ((probabilities, chosen), repeats) in by_token(routing).zip(&balance.repeats[routing.first_token..]) {
        chosen.iter().for_each(|expert| balance.loads[*expert] += repeats);
        balance
            .probabilities
            .iter_mut()
            .zip(probabilities)
            .for_each(|(sum, own)| *sum += repeats * f64::from(*own));
    }
}

/// See [`Kernels::route_backward`](crate::Kernels::route_backward). The routing must be [`route`]'s.
pub fn route_backward<B: Backend>(
    routing: &Routing<B>,
    d_weights: Tensor<B, 2>,
    balance: Option<&Balance<B>>,
) -> Tensor<B, 2> {
    let (Router { experts, active, renormalised }, choices) = (routing.router, choices(routing));
    let (device, d_weights, mut d_logits) = (d_weights.device(), to_floats(d_weights), Vec::new());
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let by_token = by_token(routing).zip(choices.weights.chunks(active).zip(d_weights.chunks(active)));
    for (token, ((probabilities, chosen), (weights, d_weights))) in by_token.enumerate() {
        let mut d_probabilities = balance.map_or_else(
            || vec![0.0; experts],
            |balance| {
                let scale = balance.gradient_scale() * balance.repeats_of(routing)[token];
                balance.loads.iter().map(|load| (load * scale) as f32).collect()
            },
        );
        let (share, mean) = match renormalised {
            true => (chosen.iter().map(|expert| probabilities[*expert]).sum(), dot(weights, d_weights)),
            false => (1.0, 0.0),
        };
        chosen
            .iter()
            .zip(d_weights)
            .for_each(|(expert, d_weight)| d_probabilities[*expert] += (d_weight - mean) / share);
        let mean = dot(probabilities, &d_probabilities);
        d_logits.extend(probabilities.iter().zip(&d_probabilities).map(|(own, d_own)| own * (d_own - mean)));
    }
    floats(d_logits, [routing.blend.tokens(), experts], choices.dtype, &device)
}
