use std::slice;

use burn::tensor::Tensor;
use kernels::ops::{self, Ops};
use kernels::{Balance, Kernels, Router, Routing};
use nf4_quant::Nf4Backend;

use super::experts::{RoutedMlp, RoutedMlpTape};
use super::gate::{GateTape, gate};
use super::mlp::{Mlp, MlpTape};
use super::parallel::{Parallel, ParallelTape};
use super::{Linear, LinearTape, Pass};
use crate::Error;
use crate::description::{MixtureConfig, RouterConfig};
use crate::loader::Loader;

/// Routed experts, and perhaps an MLP that every token passes through.
#[derive(Debug)]
pub(crate) struct Mixture<B: Kernels> {
    rule: Router,
    router: Linear<B>,
    experts: RoutedMlp<B>,
    scales: Option<Tensor<B, 1>>,
    shared: Option<(Mlp<B>, Linear<B>)>,
    parallel: Option<Parallel<B>>,
}

pub(crate) struct MixtureTape<B: Kernels> {
    pub routing: Routing<B>,
    router: LinearTape<B>,
    experts: RoutedMlpTape<B>,
    outputs: Tensor<B, 2>,
    shared: Option<(MlpTape<B>, LinearTape<B>, GateTape<B>)>,
    parallel: Option<ParallelTape<B>>,
}

impl<B: Nf4Backend> Mixture<B> {
    pub fn load(loader: &mut Loader<'_, B>, config: &MixtureConfig) -> Result<Self, Error> {
        let RouterConfig { experts, active, renormalised, .. } = config.routing;
        Ok(Self {
            rule: Router::new(experts, active, renormalised),
            router: Linear::load(loader, slice::from_ref(&config.router))?,
            experts: RoutedMlp::load(loader, &config.experts)?,
            scales: config.scales.as_ref().map(|own| loader.vector(own)).transpose()?,
            shared: match &config.shared {
                Some((expert, gate)) => {
                    Some((Mlp::load(loader, expert)?, Linear::load(loader, slice::from_ref(gate))?))
                }
                None => None,
            },
            parallel: config.parallel.as_ref().map(|own| Parallel::load(loader, own)).transpose()?,
        })
    }
}

impl<B: Kernels> Mixture<B> {
    pub fn forward<A: Ops<Plain = B>>(
        &self,
        x: Tensor<A, 2>,
        pass: &Pass<'_, A>,
    ) -> (Tensor<A, 2>, MixtureTape<B>) {
        let inputs = self.parallel.as_ref().map(|parallel| parallel.mixture_inputs(&x));
        let [for_router, for_experts] = inputs.unwrap_or_else(|| [x.clone(), x.clone()]);
        let (logits, router) = self.router.forward(for_router, pass);
        let routing = B::route(A::plain(logits.clone()), self.rule).starting_at(pass.first_row);
        let routing = self.scales.iter().fold(routing, Routing::with_scales);
        let (outputs, experts) = self.experts.forward(for_experts, &routing, pass);
        let (mut output, outputs) = (ops::blend(outputs.clone(), logits, &routing), A::plain(outputs));

        let (mut shared, mut parallel) = (None, None);
        if let Some(beside) = &self.parallel {
            let (sum, tape) = beside.forward(x, output, pass);
            (output, parallel) = (sum, Some(tape));
        } else if let Some((expert, gate_layer)) = &self.shared {
            let ((own, expert), (logits, gate_layer)) =
                (expert.forward(x.clone(), pass), gate_layer.forward(x, pass));
            let (gated, gate) = gate(own, logits);
            (output, shared) = (output + gated, Some((expert, gate_layer, gate)));
        }
        (output, MixtureTape { routing, router, experts, outputs, shared, parallel })
    }
}

impl<B: Kernels> MixtureTape<B> {
    pub fn backward(
        self,
        d_output: Tensor<B, 2>,
        gradients: &mut Tensor<B, 1>,
        balance: Option<&Balance<B>>,
    ) -> Tensor<B, 2> {
        let d_blended = self.parallel.iter().fold(d_output.clone(), |own, tape| tape.d_blended(own));
        let [d_outputs, d_logits] = ops::blend_backward(self.outputs, &self.routing, d_blended, balance);
        let d_experts = self.experts.backward(d_outputs, gradients);
        let d_router = self.router.backward(d_logits, gradients);
        if let Some(tape) = self.parallel {
            return tape.backward(d_output, [d_router, d_experts], gradients);
        }
        let dx = d_experts + d_router;
        let Some((expert, gate_layer, gate)) = self.shared else { return dx };
        let [d_own, d_logits] = gate.backward(d_output);
        dx + expert.backward(d_own, gradients) + gate_layer.backward(d_logits, gradients)
    }
}
