//! The kernels as differentiable operations: tracked under `Autodiff`, and plain calls elsewhere.
//!
//! Frozen operands always live on the plain backend, [`Ops::Plain`].

use std::fmt;
use std::sync::Arc;

use burn::backend::Autodiff;
use burn::backend::autodiff::checkpoint::base::Checkpointer;
use burn::backend::autodiff::checkpoint::strategy::CheckpointStrategy;
use burn::backend::autodiff::grads::Gradients;
use burn::backend::autodiff::ops::{Backward, Ops as Step, OpsKind};
use burn::tensor::backend::Backend;
use burn::tensor::{DType, Int, Tensor, TensorPrimitive};

use crate::{
    Activation, Attended, Balance, DeltaNet, ExpertProjection, Heads, InputRows, Kernels, LowRank, Norm,
    Part, Projection, Rotary, Routing, ShortConv, Softening, Spans, Weight,
};

/// A backend that runs [`Kernels`]: one that has them, or `Autodiff` over one.
pub trait Ops: Backend {
    /// The backend without tracking.
    type Plain: Kernels<Device = Self::Device>;

    /// The tensor's values, untracked.
    fn plain<const D: usize>(tensor: Tensor<Self, D>) -> Tensor<Self::Plain, D>;

    /// Plain values as a constant.
    fn constant<const D: usize>(tensor: Tensor<Self::Plain, D>) -> Tensor<Self, D>;

    /// Records that `output` came from `inputs`. `backward` turns its gradient into theirs.
    fn record<const N: usize>(
        inputs: [Tensor<Self, 2>; N],
        output: Tensor<Self::Plain, 2>,
        backward: impl Fn(Tensor<Self::Plain, 2>) -> [Tensor<Self::Plain, 2>; N] + Send + Sync + 'static,
    ) -> Tensor<Self, 2>;
}

impl<B: Kernels> Ops for B {
    type Plain = B;

    fn plain<const D: usize>(tensor: Tensor<B, D>) -> Tensor<B, D> {
        tensor
    }

    fn constant<const D: usize>(tensor: Tensor<B, D>) -> Tensor<B, D> {
        tensor
    }

    fn record<const N: usize>(
        _inputs: [Tensor<B, 2>; N],
        output: Tensor<B, 2>,
        _backward: impl Fn(Tensor<B, 2>) -> [Tensor<B, 2>; N] + Send + Sync + 'static,
    ) -> Tensor<B, 2> {
        output
    }
}

impl<B: Kernels, C: CheckpointStrategy> Ops for Autodiff<B, C> {
    type Plain = B;

    fn plain<const D: usize>(tensor: Tensor<Self, D>) -> Tensor<B, D> {
        tensor.inner()
    }

    fn constant<const D: usize>(tensor: Tensor<B, D>) -> Tensor<Self, D> {
        Tensor::from_inner(tensor)
    }

    fn record<const N: usize>(
        inputs: [Tensor<Self, 2>; N],
        output: Tensor<B, 2>,
        backward: impl Fn(Tensor<B, 2>) -> [Tensor<B, 2>; N] + Send + Sync + 'static,
    ) -> Tensor<Self, 2> {
        record(inputs, output, backward)
    }
}

/// [`Ops::record`], over a backend that need have no kernels.
pub(crate) fn record<B: Backend, C: CheckpointStrategy, const N: usize>(
    inputs: [Tensor<Autodiff<B, C>, 2>; N],
    output: Tensor<B, 2>,
    backward: impl Fn(Tensor<B, 2>) -> [Tensor<B, 2>; N] + Send + Sync + 'static,
) -> Tensor<Autodiff<B, C>, 2> {
    // The inputs stay alive until the step is registered, or burn would free their graph.
    let inputs = inputs.map(|input| input.into_primitive().tensor());
    let nodes = std::array::from_fn(|index| inputs[index].node.clone());
    let output = output.into_primitive().tensor();
    let recorded = Recorded::<B, N>(Arc::new(backward));
    Tensor::from_primitive(TensorPrimitive::Float(
        match recorded.prepare::<C>(nodes).compute_bound().stateful() {
            OpsKind::Tracked(step) => step.finish((), output),
            OpsKind::UnTracked(step) => step.finish(output),
        },
    ))
}

type BackwardFn<B, const N: usize> = dyn Fn(Tensor<B, 2>) -> [Tensor<B, 2>; N] + Send + Sync;

struct Recorded<B: Backend, const N: usize>(Arc<BackwardFn<B, N>>);

impl<B: Backend, const N: usize> fmt::Debug for Recorded<B, N> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("Recorded")
    }
}

impl<B: Backend, const N: usize> Backward<B, N> for Recorded<B, N> {
    type State = ();

    fn backward(self, step: Step<(), N>, gradients: &mut Gradients, _: &mut Checkpointer) {
        let d_output = Tensor::from_primitive(TensorPrimitive::Float(gradients.consume::<B>(&step.node)));
        for (parent, gradient) in step.parents.into_iter().zip((self.0)(d_output)) {
            if let Some(parent) = parent {
                gradients.register::<B>(parent.id, gradient.into_primitive().tensor());
            }
        }
    }
}

/// What [`Kernels::project_backward`] needs from a call of [`linear`].
#[derive(Debug, Clone)]
pub struct LinearTape<B: Backend> {
    x: Tensor<B, 2>,
    projection: Projection<B>,
    reduced: Option<Tensor<B, 2>>,
}

impl<B: Kernels> LinearTape<B> {
    /// The tape that [`linear`] would leave, without the work of its output.
    pub fn new(x: Tensor<B, 2>, parts: Vec<Part<B>>, factors: Option<Tensor<B, 1>>) -> Self {
        let projection = Projection::new(parts, factors);
        Self { reduced: B::reduce(x.clone(), &projection), x, projection }
    }

    /// Adds the adapters' gradients into `gradients`, and returns the input's.
    pub fn backward(self, d_output: Tensor<B, 2>, gradients: &mut Tensor<B, 1>) -> Tensor<B, 2> {
        B::project_backward(self.x, &self.projection, self.reduced, d_output, gradients, true)
            .expect("the input's gradient was asked for")
    }

    /// Adds the adapters' gradients into `gradients`, where nothing below them is trained.
    pub fn backward_to_adapters(self, d_output: Tensor<B, 2>, gradients: &mut Tensor<B, 1>) {
        B::project_backward(self.x, &self.projection, self.reduced, d_output, gradients, false);
    }
}

/// See [`Kernels::project`]. The adapters of `parts` lie in `factors`.
pub fn linear<B: Ops>(
    x: Tensor<B, 2>,
    parts: Vec<Part<B::Plain>>,
    factors: Option<Tensor<B, 1>>,
) -> (Tensor<B, 2>, LinearTape<B::Plain>) {
    let projection = Projection::new(parts, factors.clone().map(B::plain));
    let projected = B::Plain::project(B::plain(x.clone()), &projection);
    let tape = LinearTape { x: B::plain(x.clone()), projection, reduced: projected.reduced };
    let saved = tape.clone();
    let backward = move |d_output, gradients: &mut _| saved.clone().backward(d_output, gradients);
    (record_adapted(x, factors, projected.output, backward), tape)
}

/// [`Ops::record`] for a product whose `backward` adds to the gradient of `factors`, and returns that of `x`.
fn record_adapted<B: Ops>(
    x: Tensor<B, 2>,
    factors: Option<Tensor<B, 1>>,
    output: Tensor<B::Plain, 2>,
    backward: impl Fn(Tensor<B::Plain, 2>, &mut Tensor<B::Plain, 1>) -> Tensor<B::Plain, 2>
    + Send
    + Sync
    + 'static,
) -> Tensor<B, 2> {
    let count = factors.as_ref().map_or(1, |factors| factors.dims()[0]);
    let backward = move |d_output: Tensor<B::Plain, 2>| {
        let mut gradients = Tensor::zeros([count], (&d_output.device(), DType::F32));
        let dx = backward(d_output, &mut gradients);
        [dx, gradients.unsqueeze()]
    };
    match factors {
        Some(factors) => B::record([x, factors.unsqueeze()], output, backward),
        None => B::record([x], output, move |d_output| {
            let [dx, _] = backward(d_output);
            [dx]
        }),
    }
}

/// What [`Kernels::project_experts_backward`] needs from a call of [`experts`].
#[derive(Debug, Clone)]
pub struct ExpertsTape<B: Backend> {
    x: Tensor<B, 2>,
    projection: ExpertProjection<B>,
    reduced: Option<Tensor<B, 2>>,
}

impl<B: Kernels> ExpertsTape<B> {
    /// Adds the adapters' gradients into `gradients`, and returns the input's.
    pub fn backward(self, d_output: Tensor<B, 2>, gradients: &mut Tensor<B, 1>) -> Tensor<B, 2> {
        let d_sorted =
            B::project_experts_backward(self.x, &self.projection, self.reduced, d_output, gradients);
        match self.projection.input {
            InputRows::Tokens => B::blend(d_sorted, &self.projection.routing.blend.unweighted()),
            InputRows::Sorted => d_sorted,
        }
    }
}

/// See [`Kernels::project_experts`]. `adapters` are as [`ExpertProjection::with_adapters`] takes them.
pub fn experts<B: Ops>(
    x: Tensor<B, 2>,
    mut projection: ExpertProjection<B::Plain>,
    adapters: Option<(LowRank, Tensor<B, 1>)>,
) -> (Tensor<B, 2>, ExpertsTape<B::Plain>) {
    if let Some((first, factors)) = adapters.clone() {
        projection = projection.with_adapters(first, B::plain(factors));
    }
    let projected = B::Plain::project_experts(B::plain(x.clone()), &projection);
    let tape = ExpertsTape { x: B::plain(x.clone()), projection, reduced: projected.reduced };
    let saved = tape.clone();
    let backward = move |d_output, gradients: &mut _| saved.clone().backward(d_output, gradients);
    (record_adapted(x, adapters.map(|(_, factors)| factors), projected.output, backward), tape)
}

/// See [`Kernels::blend`]. The weights are those of `routing`, which came from `logits`.
pub fn blend<B: Ops>(rows: Tensor<B, 2>, logits: Tensor<B, 2>, routing: &Routing<B::Plain>) -> Tensor<B, 2> {
    let (input, routing) = (B::plain(rows.clone()), routing.clone());
    let output = B::Plain::blend(input.clone(), &routing.blend());
    B::record([rows, logits], output, move |d_output| blend_backward(input.clone(), &routing, d_output, None))
}

/// The gradients of [`blend`]'s rows and logits. See [`Kernels::route_backward`] for `balance`.
pub fn blend_backward<B: Kernels>(
    rows: Tensor<B, 2>,
    routing: &Routing<B>,
    d_output: Tensor<B, 2>,
    balance: Option<&Balance<B>>,
) -> [Tensor<B, 2>; 2] {
    let [d_rows, d_weights] = B::blend_backward(rows, &routing.blend(), d_output);
    let scales = routing.scales.clone().map(|scales| scales.reshape(d_weights.dims()));
    [d_rows, B::route_backward(routing, scales.into_iter().fold(d_weights, Tensor::mul), balance)]
}

/// See [`Kernels::rms_norm`].
pub fn rms_norm<B: Ops>(
    x: Tensor<B, 2>,
    addend: Option<Tensor<B, 2>>,
    norm: &Norm<B::Plain>,
) -> [Tensor<B, 2>; 2] {
    let [sum, normed] = B::Plain::rms_norm(B::plain(x.clone()), addend.clone().map(B::plain), norm);
    let tracked_sum = match addend {
        Some(addend) => B::record([x, addend], sum.clone(), |d_sum| [d_sum.clone(), d_sum]),
        None => x,
    };
    let norm = norm.clone();
    let backward = move |d_normed| [B::Plain::rms_norm_backward(sum.clone(), &norm, d_normed, None)];
    [tracked_sum.clone(), B::record([tracked_sum], normed, backward)]
}

/// See [`Kernels::rope`].
pub fn rope<B: Ops>(qkv: Tensor<B, 2>, heads: Heads, rotary: &Rotary<B::Plain>) -> Tensor<B, 2> {
    let (input, rotary) = (B::plain(qkv.clone()), rotary.clone());
    let saved = rotary.normalises().then(|| input.clone());
    let output = B::Plain::rope(input, heads, &rotary);
    B::record([qkv], output, move |d_output| {
        [B::Plain::rope_backward(saved.clone(), heads, &rotary, d_output)]
    })
}

/// See [`Kernels::attend`] and [`Kernels::add_sinks`]. The second result is what [`Kernels::attend_backward`] needs.
pub fn attention<B: Ops>(
    qkv: Tensor<B, 2>,
    heads: Heads,
    spans: &Spans,
    sinks: Option<&Tensor<B::Plain, 1>>,
) -> (Tensor<B, 2>, Attended<B::Plain>) {
    let (input, spans) = (B::plain(qkv.clone()), spans.clone());
    let attended = B::Plain::attend(input.clone(), None, heads, &spans);
    let attended = sinks.into_iter().fold(attended, B::Plain::add_sinks);
    let saved = attended.clone();
    let backward =
        move |d_output| [B::Plain::attend_backward(input.clone(), heads, &spans, saved.clone(), d_output)];
    (B::record([qkv], attended.output.clone(), backward), attended)
}

/// See [`Kernels::delta_net`].
pub fn delta_net<B: Ops>(x: Tensor<B, 2>, net: &DeltaNet<B::Plain>, spans: &Spans) -> Tensor<B, 2> {
    let (input, net, spans) = (B::plain(x.clone()), net.clone(), spans.clone());
    let output = B::Plain::delta_net(input.clone(), &net, &spans);
    B::record([x], output, move |d_output| {
        [B::Plain::delta_net_backward(input.clone(), &net, &spans, d_output)]
    })
}

/// See [`Kernels::short_conv`].
pub fn short_conv<B: Ops>(x: Tensor<B, 2>, conv: &ShortConv<B::Plain>) -> Tensor<B, 2> {
    let (input, conv) = (B::plain(x.clone()), conv.clone());
    let output = B::Plain::short_conv(input.clone(), &conv);
    B::record([x], output, move |d_output| [B::Plain::short_conv_backward(input.clone(), &conv, d_output)])
}

/// See [`Kernels::glu`].
pub fn glu<B: Ops>(gate_up: Tensor<B, 2>, activation: Activation) -> Tensor<B, 2> {
    let input = B::plain(gate_up.clone());
    let output = B::Plain::glu(input.clone(), activation);
    B::record([gate_up], output, move |d_output| {
        [B::Plain::glu_backward(input.clone(), activation, d_output)]
    })
}

/// See [`Kernels::log_probs`].
pub fn log_probs<B: Ops>(
    hidden: Tensor<B, 2>,
    head: &Weight<B::Plain>,
    targets: Tensor<B::Plain, 1, Int>,
    softening: impl Into<Softening>,
) -> Tensor<B, 1> {
    let (dtype, tracking) = (hidden.dtype(), B::ad_enabled(&hidden.device()));
    let found = B::Plain::log_probs(B::plain(hidden.clone()), head, targets, softening.into(), tracking);
    let Some(gradients) = found.d_hidden else {
        return B::constant(found.values);
    };
    let backward = move |d_values| [gradients.clone().mul(d_values).cast(dtype)];
    B::record([hidden], found.values.unsqueeze_dim(1), backward).squeeze_dim(1)
}
