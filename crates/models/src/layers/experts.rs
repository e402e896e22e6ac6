use burn::tensor::{DType, Tensor, TensorData};
use kernels::ops::{self, ExpertsTape, Ops};
use kernels::{ExpertProjection, Experts, InputRows, Kernels, Routing};
use nf4_quant::Nf4Backend;

use super::Pass;
use crate::Error;
use crate::description::{Activation, MatrixSpec, MlpConfig};
use crate::loader::Loader;

/// An MLP for each routed expert. Each multiplies just its own rows: nothing is padded or dropped.
#[derive(Debug)]
pub(super) struct RoutedMlp<B: Kernels> {
    gate_up: Stack<B>,
    activation: Activation,
    down: Stack<B>,
}

pub(super) struct RoutedMlpTape<B: Kernels> {
    gate_up: ExpertsTape<B>,
    gated: Tensor<B, 2>,
    activation: Activation,
    down: ExpertsTape<B>,
}

#[derive(Debug)]
struct Stack<B: Kernels> {
    experts: Experts<B>,
    /// Its index among the model's linear layers.
    layer: usize,
}

impl<B: Nf4Backend> Stack<B> {
    fn load(loader: &mut Loader<'_, B>, spec: &MatrixSpec) -> Result<Self, Error> {
        let (layer, experts) = (loader.linears.len(), B::experts(loader.matrices(spec)?, loader.device));
        let Some(bias) = spec.bias() else { return Ok(Self { layer, experts }) };
        let all: Vec<f32> = loader.checkpoint.take_floats(&bias.name, &bias.shape)?.iter().collect();
        let own = |bias: &[f32]| loader.upload(TensorData::from(bias), DType::F32);
        Ok(Self { layer, experts: experts.with_biases(all.chunks(spec.dims[0]).map(own).collect()) })
    }
}

impl<B: Kernels> Stack<B> {
    fn forward<A: Ops<Plain = B>>(
        &self,
        (x, input): (Tensor<A, 2>, InputRows),
        routing: &Routing<B>,
        pass: &Pass<'_, A>,
    ) -> (Tensor<A, 2>, ExpertsTape<B>) {
        let adapters =
            pass.adapter.and_then(|adapter| Some((adapter.low_rank(self.layer)?, adapter.factors().clone())));
        ops::experts(x, ExpertProjection::new(self.experts.clone(), routing.clone(), input), adapters)
    }
}

impl<B: Nf4Backend> RoutedMlp<B> {
    pub fn load(loader: &mut Loader<'_, B>, config: &MlpConfig) -> Result<Self, Error> {
        let [gate_up] = &config.gate_up[..] else { panic!("every family fuses its experts' gate and up") };
        let (gate_up, down) = (Stack::load(loader, gate_up)?, Stack::load(loader, &config.down)?);
        Ok(Self { gate_up, activation: config.activation, down })
    }
}

impl<B: Kernels> RoutedMlp<B> {
    /// From a row for each token to one for each of the routing's rows.
    pub fn forward<A: Ops<Plain = B>>(
        &self,
        x: Tensor<A, 2>,
        routing: &Routing<B>,
        pass: &Pass<'_, A>,
    ) -> (Tensor<A, 2>, RoutedMlpTape<B>) {
        let (gated, gate_up) = self.gate_up.forward((x, InputRows::Tokens), routing, pass);
        let activated = ops::glu(gated.clone(), self.activation);
        let (output, down) = self.down.forward((activated, InputRows::Sorted), routing, pass);
        (output, RoutedMlpTape { gate_up, gated: A::plain(gated), activation: self.activation, down })
    }
}

impl<B: Kernels> RoutedMlpTape<B> {
    pub fn backward(self, d_output: Tensor<B, 2>, gradients: &mut Tensor<B, 1>) -> Tensor<B, 2> {
        let d_gated = B::glu_backward(self.gated, self.activation, self.down.backward(d_output, gradients));
        self.gate_up.backward(d_gated, gradients)
    }
}
