use std::slice;

use burn::tensor::Tensor;
use kernels::ops::{self, Ops};
use kernels::{Balance, Kernels, Router, Routing};
use nf4_quant::Nf4Backend;

use super::experts::{RoutedMlp, RoutedMlpTape};
use super::gate::{GateTape, gate};
use super::mlp::{Mlp, MlpTape};
use super::{Linear, LinearTape, Pass};
use crate::Error;
use crate::description::{MixtureConfig, RouterConfig};
use crate::loader::Loader;

/// Routed experts, and perhaps a gated one that every token passes through.
#[derive(Debug)]
pub(crate) struct Mixture<B: Kernels> {
    rule: Router,
    router: Linear<B>,
    experts: RoutedMlp<B>,
    shared: Option<(Mlp<B>, Linear<B>)>,
}

pub(crate) struct MixtureTape<B: Kernels> {
    pub routing: Routing<B>,
    router: LinearTape<B>,
    experts: RoutedMlpTape<B>,
    outputs: Tensor<B, 2>,
    shared: Option<(MlpTape<B>, LinearTape<B>, GateTape<B>)>,
}

impl<B: Nf4Backend> Mixture<B> {
    pub fn load(loader: &mut Loader<'_, B>, config: &MixtureConfig) -> Result<Self, Error> {
        let RouterConfig { experts, active, renormalised, .. } = config.routing;
        Ok(Self {
            rule: Router::new(experts, active, renormalised),
            router: Linear::load(loader, slice::from_ref(&config.router))?,
            experts: RoutedMlp::load(loader, &config.experts)?,
            shared: match &config.shared {
                Some((expert, gate)) => {
                    Some((Mlp::load(loader, expert)?, Linear::load(loader, slice::from_ref(gate))?))
                }
                None => None,
            },
        })
    }
}

impl<B: Kernels> Mixture<B> {
    pub fn forward<A: Ops<Plain = B>>(
        &self,
        x: Tensor<A, 2>,
        pass: &Pass<'_, A>,
    ) -> (Tensor<A, 2>, MixtureTape<B>) {
        let (logits, router) = self.router.forward(x.clone(), pass);
        let routing = B::route(A::plain(logits.clone()), self.rule).starting_at(pass.first_row);
        let (outputs, experts) = self.experts.forward(x.clone(), &routing, pass);
        let (mut output, outputs) = (ops::blend(outputs.clone(), logits, &routing), A::plain(outputs));

        let mut shared = None;
        if let Some((expert, gate_layer)) = &self.shared {
            let ((own, expert), (logits, gate_layer)) =
                (expert.forward(x.clone(), pass), gate_layer.forward(x, pass));
            let (gated, gate) = gate(own, logits);
            (output, shared) = (output + gated, Some((expert, gate_layer, gate)));
        }
        (output, MixtureTape { routing, router, experts, outputs, shared })
    }
}

impl<B: Kernels> MixtureTape<B> {
    pub fn backward(
        self,
        d_output: Tensor<B, 2>,
        gradients: &mut Tensor<B, 1>,
        balance: Option<&Balance<B>>,
    ) -> Tensor<B, 2> {
        let [d_outputs, d_weights] = B::blend_backward(self.outputs, self.routing.blend(), d_output.clone());
        let d_logits = B::route_backward(&self.routing, d_weights, balance);
        let dx = self.experts.backward(d_outputs, gradients) + self.router.backward(d_logits, gradients);
        let Some((expert, gate_layer, gate)) = self.shared else { return dx };
        let [d_own, d_logits] = gate.backward(d_output);
        dx + expert.backward(d_own, gradients) + gate_layer.backward(d_logits, gradients)
    }
}
