use std::slice;
use std::sync::Arc;

use burn::tensor::Tensor;
use kernels::ops::Ops;
use kernels::{Kernels, floats, indices, to_floats};
use nf4_quant::Nf4Backend;

use super::gate::{GateTape, gate};
use super::mlp::{Mlp, MlpTape};
use super::routing::{Balance, Routing};
use super::{Linear, LinearTape, Pass};
use crate::Error;
use crate::description::{MixtureConfig, RouterConfig};
use crate::loader::Loader;

/// Routed experts, and perhaps a gated one that every token passes through.
///
/// Tokens are sorted by expert, and each expert multiplies just its own rows: nothing is padded or dropped.
#[derive(Debug)]
pub(crate) struct Mixture<B: Kernels> {
    config: RouterConfig,
    router: Linear<B>,
    experts: Vec<Mlp<B>>,
    shared: Option<(Mlp<B>, Linear<B>)>,
}

pub(crate) struct MixtureTape<B: Kernels> {
    pub routing: Arc<Routing>,
    router: LinearTape<B>,
    /// Of the experts that had rows.
    experts: Vec<MlpTape<B>>,
    outputs: Tensor<B, 2>,
    shared: Option<(MlpTape<B>, LinearTape<B>, GateTape<B>)>,
}

impl<B: Nf4Backend> Mixture<B> {
    pub fn load(loader: &mut Loader<'_, B>, config: &MixtureConfig) -> Result<Self, Error> {
        Ok(Self {
            config: config.routing,
            router: Linear::load(loader, slice::from_ref(&config.router))?,
            experts: Mlp::load_copies(loader, &config.experts)?,
            shared: match &config.shared {
                Some((expert, gate)) => {
                    Some((Mlp::load(loader, expert)?, Linear::load(loader, slice::from_ref(gate))?))
                }
                None => None,
            },
        })
    }
}

/// The gradients of the experts' outputs and of the router's logits.
fn blend_backward<B: Kernels>(
    routing: &Routing,
    outputs: Tensor<B, 2>,
    d_output: Tensor<B, 2>,
    balance: Option<&Balance>,
) -> [Tensor<B, 2>; 2] {
    let shape = [d_output.dims()[0], routing.groups.len()];
    let [d_outputs, d_weights] = B::blend_backward(outputs, &routing.weighted(), d_output);
    let d_logits = floats(
        routing.backward(&to_floats(d_weights), balance),
        shape,
        d_outputs.dtype(),
        &d_outputs.device(),
    );
    [d_outputs, d_logits]
}

impl<B: Kernels> Mixture<B> {
    pub fn forward<A: Ops<Plain = B>>(
        &self,
        x: Tensor<A, 2>,
        pass: &Pass<'_, A>,
    ) -> (Tensor<A, 2>, MixtureTape<B>) {
        let (logits, router) = self.router.forward(x.clone(), pass);
        let routing =
            Arc::new(Routing::new(to_floats(A::plain(logits.clone())), self.config, pass.first_row));
        let (plain, saved) = (A::plain(x.clone()), routing.clone());
        let sorted = plain.clone().select(0, indices(&routing.tokens, &plain.device()));
        let sorted =
            A::record([x.clone()], sorted, move |d_sorted| [B::blend(d_sorted, &saved.unweighted())]);

        let busy = self.experts.iter().zip(&routing.groups).filter(|(_, rows)| !rows.is_empty());
        let (outputs, experts) = busy
            .map(|(expert, rows)| expert.forward(sorted.clone().narrow(0, rows.start, rows.len()), pass))
            .unzip();
        let tracked = Tensor::cat(outputs, 0);
        let outputs = A::plain(tracked.clone());
        let (blended, saved) =
            (B::blend(outputs.clone(), &routing.weighted()), (routing.clone(), outputs.clone()));
        let mut output = A::record([tracked, logits], blended, move |d_output| {
            blend_backward(&saved.0, saved.1.clone(), d_output, None)
        });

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
        balance: Option<&Balance>,
    ) -> Tensor<B, 2> {
        let [d_outputs, d_logits] = blend_backward(&self.routing, self.outputs, d_output.clone(), balance);
        let busy = self.experts.into_iter().zip(self.routing.groups.iter().filter(|rows| !rows.is_empty()));
        let d_sorted = busy.map(|(expert, rows)| {
            expert.backward(d_outputs.clone().narrow(0, rows.start, rows.len()), gradients)
        });
        let dx = B::blend(Tensor::cat(d_sorted.collect(), 0), &self.routing.unweighted());
        let dx = dx + self.router.backward(d_logits, gradients);
        let Some((expert, gate_layer, gate)) = self.shared else { return dx };
        let [d_own, d_logits] = gate.backward(d_output);
        dx + expert.backward(d_own, gradients) + gate_layer.backward(d_logits, gradients)
    }
}
