//! The loss that spreads a mixture's tokens over its experts.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use crate::{Routing, Scalar, Spans};

/// The Switch Transformer's load-balancing loss, over all of a batch's layers at once, as transformers
/// has it: the number of experts, times the sum over them of mean load times mean probability.
#[derive(Debug)]
pub struct Balance<B: Backend> {
    /// The sequences that each token is part of, so that sharing a prefix changes nothing.
    pub(crate) repeats: Vec<f64>,
    /// Each expert's sums, of the routings that the host made.
    pub(crate) loads: Vec<f64>,
    pub(crate) probabilities: Vec<f64>,
    /// The same, if the device makes them.
    pub(crate) on_device: Option<DeviceSums<B>>,
    total: f64,
    /// What the loss is multiplied by in the gradient.
    pub weight: f64,
}

#[derive(Debug)]
#[cfg_attr(not(feature = "cuda"), allow(dead_code))]
pub(crate) struct DeviceSums<B: Backend> {
    pub repeats: Tensor<B, 1>,
    /// The loads, and then the probabilities.
    pub sums: Tensor<B, 1>,
}

impl<B: Backend> Balance<B> {
    /// For a batch whose routings are yet to be [added](crate::Kernels::add_loads).
    pub fn new(spans: &Spans, experts: usize) -> Self {
        let mut repeats = vec![0.0; spans.tokens()];
        spans.as_slice().iter().flat_map(|span| span.prefix.clone()).for_each(|row| repeats[row] += 1.0);
        repeats.iter_mut().for_each(|count| *count = f64::max(*count, 1.0));
        let (loads, probabilities) = (vec![0.0; experts], vec![0.0; experts]);
        Self { repeats, loads, probabilities, on_device: None, total: 0.0, weight: 0.0 }
    }

    /// The `repeats` of a routing's tokens. It panics unless the routing is of this batch and these experts.
    pub(crate) fn repeats_of(&self, routing: &Routing<B>) -> &[f64] {
        assert_eq!(routing.router.experts, self.loads.len(), "the experts to balance");
        &self.repeats[routing.first_token..][..routing.blend.tokens()]
    }

    /// Counts a routing's tokens towards the means.
    pub(crate) fn count(&mut self, routing: &Routing<B>) {
        self.total += self.repeats_of(routing).iter().sum::<f64>();
    }

    fn scale(&self) -> f64 {
        self.loads.len() as f64 / (self.total * self.total)
    }

    /// The gradient of a token's probability is this, times the token's repeats, times the expert's load.
    pub(crate) fn gradient_scale(&self) -> f64 {
        self.weight * self.scale()
    }

    /// The loss, unweighted. This does not wait for the device.
    pub fn loss(&self) -> Scalar<B> {
        let Some(DeviceSums { sums, .. }) = &self.on_device else {
            let products = self.loads.iter().zip(&self.probabilities).map(|(load, sum)| load * sum);
            return Scalar::Host(self.scale() * products.sum::<f64>());
        };
        let experts = self.loads.len();
        let [loads, probabilities] = [0, experts].map(|start| sums.clone().narrow(0, start, experts));
        Scalar::Device(loads * probabilities * self.scale())
    }
}
