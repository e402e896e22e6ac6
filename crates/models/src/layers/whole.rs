//! Linear modules and norms that an adapter trains whole: PEFT's `modules_to_save`.

use std::ops::Range;

use burn::tensor::{DType, Tensor};
use kernels::ops::Ops;
use kernels::{Kernels, Norm, Part, Weight, add_into};
use lora::Adapter;

use super::{Pass, Stream};
use crate::description::NormConfig;

/// The rows of `width` values that lie at `place` in an adapter's buffer.
pub(crate) fn trained_matrix<B: Kernels>(
    factors: &Tensor<B, 1>,
    place: &Range<usize>,
    width: usize,
) -> Tensor<B, 2> {
    factors.clone().slice(place.clone()).reshape([place.len() / width, width])
}

/// `output`. Under `Autodiff`, `backward` also takes its gradient, and adds to that of the adapter's buffer.
pub(crate) fn with_gradient<A: Ops>(
    output: Tensor<A, 2>,
    adapter: Option<&Adapter<A>>,
    backward: impl Fn(Tensor<A::Plain, 2>, &mut Tensor<A::Plain, 1>) + Send + Sync + 'static,
) -> Tensor<A, 2> {
    let Some(adapter) = adapter.filter(|_| A::ad_enabled(&output.device())) else { return output };
    let (count, zeros) = (adapter.parameters(), A::plain(output.clone()).zeros_like());
    let backward = move |d_output: Tensor<A::Plain, 2>| {
        let mut gradients = Tensor::zeros([count], (&d_output.device(), DType::F32));
        backward(d_output, &mut gradients);
        [gradients.unsqueeze()]
    };
    output + A::record([adapter.factors().clone().unsqueeze()], zeros, backward)
}

/// Where a trained linear module is, in the adapter's buffer and among its projection's outputs.
#[derive(Clone)]
pub(crate) struct WholeLinear {
    weight: Range<usize>,
    bias: Option<Range<usize>>,
    columns: Range<usize>,
    layer: usize,
}

impl WholeLinear {
    /// The model's `layer`th layer, if `adapter` trains it whole. `bias` is the name of any that it has.
    pub fn new<A: Ops>(
        adapter: &Adapter<A>,
        layer: usize,
        bias: Option<&str>,
        columns: Range<usize>,
    ) -> Option<Self> {
        let weight = adapter.whole(layer)?;
        Some(Self { weight, bias: bias.and_then(|name| adapter.whole_vector(name)), columns, layer })
    }

    /// It takes the place of its frozen twin among `parts`, which start at layer `first`.
    pub fn replace<A: Ops>(
        &self,
        parts: &mut [Part<A::Plain>],
        first: usize,
        pass: &Pass<'_, A>,
        dtype: DType,
    ) {
        let Some(factors) = pass.adapter.map(|adapter| A::plain(adapter.factors().clone())) else { return };
        let cast =
            || trained_matrix(&factors, &self.weight, self.weight.len() / self.columns.len()).cast(dtype);
        let weight = Weight::Dense(pass.derived[self.layer].get_or_init(cast).clone());
        parts[self.layer - first] = Part::new(weight, self.bias.clone().map(|place| factors.slice(place)));
    }

    /// Adds its gradient, from its projection's input `x` and the gradient of that one's whole output.
    pub fn backward<B: Kernels>(
        &self,
        x: &Tensor<B, 2>,
        d_output: &Tensor<B, 2>,
        gradients: &mut Tensor<B, 1>,
    ) {
        let d_own = d_output.clone().narrow(1, self.columns.start, self.columns.len()).cast(DType::F32);
        add_into(
            gradients,
            self.weight.clone(),
            B::multiply(d_own.clone().transpose(), x.clone().cast(DType::F32)),
        );
        if let Some(place) = self.bias.clone() {
            add_into(gradients, place, B::sum_along(d_own, 0));
        }
    }
}

/// A norm as one pass has it: frozen, or with an adapter's weight.
#[derive(Clone)]
pub(crate) struct PassNorm<B: Kernels> {
    norm: Norm<B>,
    /// The weight's place in the adapter's buffer, and what it is multiplied by.
    trained: Option<(Range<usize>, f32)>,
}

impl<B: Kernels> PassNorm<B> {
    /// `frozen` has the weight that `config` names, times `gain`.
    pub fn new<A: Ops<Plain = B>>(
        frozen: &Norm<B>,
        config: &NormConfig,
        gain: f32,
        pass: &Pass<'_, A>,
    ) -> Self {
        let found =
            pass.adapter.and_then(|adapter| Some((adapter, adapter.whole_vector(&config.weight.name)?)));
        let Some((adapter, place)) = found else { return Self { norm: frozen.clone(), trained: None } };
        let (stored, gain) = (A::plain(adapter.factors().clone()).slice(place.clone()), gain * config.scale);
        let weight = (stored + config.weight.transform.apply(0.0)) * gain;
        Self { norm: Norm { weight, epsilon: frozen.epsilon }, trained: Some((place, gain)) }
    }

    /// The stream's sum, and its norm.
    pub fn forward<A: Ops<Plain = B>>(&self, stream: Stream<A>, pass: &Pass<'_, A>) -> [Tensor<A, 2>; 2] {
        let [sum, normed] = stream.normalise(&self.norm);
        if self.trained.is_none() {
            return [sum, normed];
        }
        let (own, input) = (self.clone(), A::plain(sum.clone()));
        [
            sum,
            with_gradient(normed, pass.adapter, move |d_normed, all| {
                own.add_gradient(&input, &d_normed, all)
            }),
        ]
    }

    fn add_gradient(&self, sum: &Tensor<B, 2>, d_normed: &Tensor<B, 2>, gradients: &mut Tensor<B, 1>) {
        let Some((place, gain)) = self.trained.clone() else { return };
        let unit = Norm { weight: self.norm.weight.ones_like(), epsilon: self.norm.epsilon };
        let [_, plain] = B::rms_norm(sum.clone().cast(DType::F32), None, &unit);
        add_into(gradients, place, B::sum_along(plain * d_normed.clone().cast(DType::F32), 0) * gain);
    }

    /// [`Kernels::rms_norm_backward`], which also adds a trained weight's gradient to `gradients`.
    pub fn backward(
        &self,
        sum: Tensor<B, 2>,
        d_normed: Tensor<B, 2>,
        d_sum: Option<Tensor<B, 2>>,
        gradients: &mut Tensor<B, 1>,
    ) -> Tensor<B, 2> {
        self.add_gradient(&sum, &d_normed, gradients);
        B::rms_norm_backward(sum, &self.norm, d_normed, d_sum)
    }
}
