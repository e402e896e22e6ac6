//! The backend extension: every operation of a training step, forward and backward.

use burn::tensor::backend::Backend;
use burn::tensor::{Int, Tensor};

use crate::{
    Activation, AdamW, Attended, Balance, Blend, DecodingPass, DeltaNet, DeltaState, Divergence, Divergences,
    Draw, Drawn, ExpertProjection, Experts, Heads, LogProbs, Logits, Moments, Norm, PackedMoments, Projected,
    Projection, Replays, Rotary, Router, Routing, ShortConv, Softening, Spans, Weight, reference,
};

/// A backend's kernels. Each defaults to its [`reference`](mod@reference), so an empty `impl` is correct.
///
/// Nothing here is tracked by `Autodiff`; [`ops`](crate::ops) has the tracked forms.
pub trait Kernels: Backend {
    /// Applies every part of `projection` to `x`, `[tokens, inputs]`.
    fn project(x: Tensor<Self, 2>, projection: &Projection<Self>) -> Projected<Self> {
        reference::project(x, projection)
    }

    /// [`Projected::reduced`] alone, for a backward pass whose forward output nobody needs.
    fn reduce(x: Tensor<Self, 2>, projection: &Projection<Self>) -> Option<Tensor<Self, 2>> {
        Self::project(x, projection).reduced
    }

    /// Adds the adapters' gradients into `gradients`, and returns `x`'s if `wants_input` is set.
    /// `reduced` comes from the forward pass.
    fn project_backward(
        x: Tensor<Self, 2>,
        projection: &Projection<Self>,
        reduced: Option<Tensor<Self, 2>>,
        d_output: Tensor<Self, 2>,
        gradients: &mut Tensor<Self, 1>,
        wants_input: bool,
    ) -> Option<Tensor<Self, 2>> {
        reference::project_backward(x, projection, reduced, d_output, gradients, wants_input)
    }

    /// Returns `sum = x + addend`, which is the residual stream, and its RMS norm.
    fn rms_norm(
        x: Tensor<Self, 2>,
        addend: Option<Tensor<Self, 2>>,
        norm: &Norm<Self>,
    ) -> [Tensor<Self, 2>; 2] {
        reference::rms_norm(x, addend, norm)
    }

    /// The whole gradient of `sum`: what comes through the norm, plus `d_sum`, which bypasses it.
    fn rms_norm_backward(
        sum: Tensor<Self, 2>,
        norm: &Norm<Self>,
        d_normed: Tensor<Self, 2>,
        d_sum: Option<Tensor<Self, 2>>,
    ) -> Tensor<Self, 2> {
        reference::rms_norm_backward(sum, norm, d_normed, d_sum)
    }

    /// Normalises and rotates the query and key heads of `qkv`. Values pass through.
    fn rope(qkv: Tensor<Self, 2>, heads: Heads, rotary: &Rotary<Self>) -> Tensor<Self, 2> {
        reference::rope(qkv, heads, rotary)
    }

    /// The gradient of [`rope`](Self::rope)'s input, which is needed if [`Rotary::normalises`].
    fn rope_backward(
        input: Option<Tensor<Self, 2>>,
        heads: Heads,
        rotary: &Rotary<Self>,
        d_output: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        reference::rope_backward(input, heads, rotary, d_output)
    }

    /// Causal attention with grouped queries. Keys and values come from `qkv`, or from `cache`,
    /// whose rows hold all key heads and then all value heads.
    fn attend(
        qkv: Tensor<Self, 2>,
        cache: Option<&Tensor<Self, 2>>,
        heads: Heads,
        spans: &Spans,
    ) -> Attended<Self> {
        reference::attend(qkv, cache, heads, spans)
    }

    /// Gives each query head one more key, whose score is its f32 sink and whose value is zero.
    /// [`attend_backward`](Self::attend_backward) takes the result as it is.
    fn add_sinks(attended: Attended<Self>, sinks: &Tensor<Self, 1>) -> Attended<Self> {
        reference::add_sinks(attended, sinks)
    }

    /// The gradient of `qkv`, for attention without a cache.
    fn attend_backward(
        qkv: Tensor<Self, 2>,
        heads: Heads,
        spans: &Spans,
        attended: Attended<Self>,
        d_output: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        reference::attend_backward(qkv, heads, spans, attended, d_output)
    }

    /// Copies the keys and values of `qkv` to their rows of `cache`.
    fn cache_keys(cache: &mut Tensor<Self, 2>, qkv: Tensor<Self, 2>, heads: Heads, spans: &Spans) {
        reference::cache_keys(cache, qkv, heads, spans);
    }

    /// A gated short convolution, from its projected input to its gated output.
    fn short_conv(input: Tensor<Self, 2>, conv: &ShortConv<Self>) -> Tensor<Self, 2> {
        reference::short_conv(input, conv)
    }

    /// The gradient of [`short_conv`](Self::short_conv)'s input.
    fn short_conv_backward(
        input: Tensor<Self, 2>,
        conv: &ShortConv<Self>,
        d_output: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        reference::short_conv_backward(input, conv, d_output)
    }

    /// A gated delta-rule layer, from its projected input to its gated output. Its memory and its
    /// convolution start empty in each span, or go on from the end of the span's prefix.
    fn delta_net(x: Tensor<Self, 2>, net: &DeltaNet<Self>, spans: &Spans) -> Tensor<Self, 2> {
        reference::delta_net(x, net, spans)
    }

    /// The gradient of [`delta_net`](Self::delta_net)'s input.
    fn delta_net_backward(
        x: Tensor<Self, 2>,
        net: &DeltaNet<Self>,
        spans: &Spans,
        d_output: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        reference::delta_net_backward(x, net, spans, d_output)
    }

    /// The same layer, where each span goes on from its own slot of `state`, and updates it.
    fn delta_net_cached(
        x: Tensor<Self, 2>,
        net: &DeltaNet<Self>,
        spans: &Spans,
        state: &mut DeltaState<Self>,
        slots: &[usize],
    ) -> Tensor<Self, 2> {
        reference::delta_net_cached(x, net, spans, state, slots)
    }

    /// Chooses each token's experts from `logits`, `[tokens, experts]`, and sorts the tokens by expert.
    fn route(logits: Tensor<Self, 2>, router: Router) -> Routing<Self> {
        reference::route(logits, router)
    }

    /// Adds a routing's tokens to the loads and the probabilities of `balance`.
    fn add_loads(balance: &mut Balance<Self>, routing: &Routing<Self>) {
        reference::add_loads(balance, routing);
    }

    /// The gradient of the logits, from that of the blend's weights, and from the loss of a `balance` that has all the
    /// batch's routings.
    fn route_backward(
        routing: &Routing<Self>,
        d_weights: Tensor<Self, 2>,
        balance: Option<&Balance<Self>>,
    ) -> Tensor<Self, 2> {
        reference::route_backward(routing, d_weights, balance)
    }

    /// Makes matrices of one shape, which are on `device`, ready for [`project_experts`](Self::project_experts).
    fn experts(matrices: Vec<Weight<Self>>, _device: &Self::Device) -> Experts<Self> {
        Experts::new(matrices)
    }

    /// Multiplies each of a routing's rows by its expert. [`Projected::reduced`] may be padded.
    fn project_experts(x: Tensor<Self, 2>, projection: &ExpertProjection<Self>) -> Projected<Self> {
        reference::project_experts(x, projection)
    }

    /// Adds the adapters' gradients into `gradients`, and returns that of each of the routing's rows of `x`.
    fn project_experts_backward(
        x: Tensor<Self, 2>,
        projection: &ExpertProjection<Self>,
        reduced: Option<Tensor<Self, 2>>,
        d_output: Tensor<Self, 2>,
        gradients: &mut Tensor<Self, 1>,
    ) -> Tensor<Self, 2> {
        reference::project_experts_backward(x, projection, reduced, d_output, gradients)
    }

    /// Each token's weighted sum of its `rows`.
    fn blend(rows: Tensor<Self, 2>, blend: &Blend<Self>) -> Tensor<Self, 2> {
        reference::blend(rows, blend)
    }

    /// The gradients of `rows`, and of the weights as f32 `[tokens, per token]`.
    fn blend_backward(
        rows: Tensor<Self, 2>,
        blend: &Blend<Self>,
        d_output: Tensor<Self, 2>,
    ) -> [Tensor<Self, 2>; 2] {
        reference::blend_backward(rows, blend, d_output)
    }

    /// `x·sigmoid(logits)`, with a logit for each element or one for each row.
    fn gate(x: Tensor<Self, 2>, logits: Tensor<Self, 2>) -> Tensor<Self, 2> {
        reference::gate(x, logits)
    }

    /// The gradients of `x` and of the logits.
    fn gate_backward(
        x: Tensor<Self, 2>,
        logits: Tensor<Self, 2>,
        d_output: Tensor<Self, 2>,
    ) -> [Tensor<Self, 2>; 2] {
        reference::gate_backward(x, logits, d_output)
    }

    /// `activation(gate)·up`. Each row of `gate_up` holds its gates and then its values, unless `activation` says otherwise.
    fn glu(gate_up: Tensor<Self, 2>, activation: Activation) -> Tensor<Self, 2> {
        reference::glu(gate_up, activation)
    }

    /// The gradient of `gate_up`.
    fn glu_backward(
        gate_up: Tensor<Self, 2>,
        activation: Activation,
        d_output: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        reference::glu_backward(gate_up, activation, d_output)
    }

    /// The log-softmax of the softened `hidden·headᵀ` at each row's target, without holding all logits.
    fn log_probs(
        hidden: Tensor<Self, 2>,
        head: &Weight<Self>,
        targets: Tensor<Self, 1, Int>,
        softening: Softening,
        wants_gradient: bool,
    ) -> LogProbs<Self> {
        reference::log_probs(hidden, head, targets, softening, wants_gradient)
    }

    /// Each row's divergence between two models' distributions, without holding all logits. With `gradient_tokens`
    /// it finds the gradient for the student's hidden states too, and for its logits of those tokens.
    fn divergence(
        student: &Logits<Self>,
        teacher: &Logits<Self>,
        divergence: Divergence,
        gradient_tokens: Option<&[u32]>,
    ) -> Divergences<Self> {
        reference::divergence(student, teacher, divergence, gradient_tokens)
    }

    /// Draws tokens from rows of f32 `logits`: `None` where a logit is not finite. This waits for the device.
    fn draw(logits: Tensor<Self, 2>, draws: &[Draw]) -> Vec<Option<Drawn>> {
        reference::draw(logits, draws)
    }

    /// What `run` gives, which must depend only on `pass`, and on what is the same for every use of `replays`. A
    /// backend may repeat the launches of an earlier call, and not call `run`.
    fn replayed(
        _replays: &mut Replays,
        _pass: &DecodingPass<Self>,
        run: &mut dyn FnMut() -> Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        run()
    }

    /// `a·b`. This and the two sums are burn's own operations, except that a GPU does not time several ways to choose
    /// one. That would take minutes, and another run could choose a way that rounds otherwise.
    fn multiply(a: Tensor<Self, 2>, b: Tensor<Self, 2>) -> Tensor<Self, 2> {
        a.matmul(b)
    }

    /// The sums along `axis`, which is left with a length of 1.
    fn sum_along(x: Tensor<Self, 2>, axis: usize) -> Tensor<Self, 2> {
        x.sum_dim(axis)
    }

    /// The sum of all `values`, as `[1]`.
    fn sum(values: Tensor<Self, 1>) -> Tensor<Self, 1> {
        values.sum()
    }

    /// The sum of the squares of a flat f32 buffer, as `[1]`.
    fn sum_of_squares(values: &Tensor<Self, 1>) -> Tensor<Self, 1> {
        reference::sum_of_squares(values)
    }

    /// Updates flat f32 `parameters` and their `moments`, and sets `gradients` to zero.
    fn adamw(
        parameters: &mut Tensor<Self, 1>,
        gradients: &mut Tensor<Self, 1>,
        moments: &mut Moments<Self>,
        settings: &AdamW,
    ) {
        reference::adamw(parameters, gradients, moments, settings);
    }

    /// The same with 8-bit moments. The update uses them before they are rounded again.
    fn adamw_8bit(
        parameters: &mut Tensor<Self, 1>,
        gradients: &mut Tensor<Self, 1>,
        moments: &mut PackedMoments<Self>,
        settings: &AdamW,
    ) {
        reference::adamw_8bit(parameters, gradients, moments, settings);
    }
}
