//! The CPU kernels. Each is written once over a small SIMD trait, and the instruction set is chosen
//! at run time. Results do not depend on the number of threads or on their timing.

mod adamw;
mod attention;
mod blend;
mod convolution;
mod delta;
mod divergence;
mod gemm;
mod glu;
mod linear;
mod log_probs;
mod math;
mod matrix;
mod output;
mod rowwise;

use burn::tensor::{Int, Tensor};
use tracing::trace_span;

pub use crate::rows::{NibbleSource, RowSource};
pub use crate::simd::Isa;

use crate::{
    Activation, AdamW, Attended, Blend, Cpu, DeltaNet, DeltaState, Divergence, Divergences, Heads, Kernels,
    LogProbs, Logits, Moments, Norm, PackedMoments, Projected, Projection, Rotary, ShortConv, Softening,
    Spans, Weight,
};

type Rows = Tensor<Cpu, 2>;
type Flat = Tensor<Cpu, 1>;

impl Kernels for Cpu {
    fn project(x: Rows, projection: &Projection<Self>) -> Projected<Self> {
        trace_span!("project").in_scope(|| linear::project(x, projection))
    }

    fn reduce(x: Rows, projection: &Projection<Self>) -> Option<Rows> {
        trace_span!("project").in_scope(|| linear::reduce_alone(x, projection))
    }

    fn project_backward(
        x: Rows,
        projection: &Projection<Self>,
        reduced: Option<Rows>,
        d_output: Rows,
        gradients: &mut Flat,
        wants_input: bool,
    ) -> Option<Rows> {
        trace_span!("project_backward")
            .in_scope(|| linear::project_backward(x, projection, reduced, d_output, gradients, wants_input))
    }

    fn rms_norm(x: Rows, addend: Option<Rows>, norm: &Norm<Self>) -> [Rows; 2] {
        trace_span!("rms_norm").in_scope(|| rowwise::rms_norm(x, addend, norm))
    }

    fn rms_norm_backward(sum: Rows, norm: &Norm<Self>, d_normed: Rows, d_sum: Option<Rows>) -> Rows {
        trace_span!("rms_norm_backward").in_scope(|| rowwise::rms_norm_backward(sum, norm, d_normed, d_sum))
    }

    fn rope(qkv: Rows, heads: Heads, rotary: &Rotary<Self>) -> Rows {
        trace_span!("rope").in_scope(|| rowwise::rope(qkv, heads, rotary))
    }

    fn rope_backward(input: Option<Rows>, heads: Heads, rotary: &Rotary<Self>, d_output: Rows) -> Rows {
        trace_span!("rope_backward").in_scope(|| rowwise::rope_backward(input, heads, rotary, d_output))
    }

    fn attend(qkv: Rows, cache: Option<&Rows>, heads: Heads, spans: &Spans) -> Attended<Self> {
        trace_span!("attend").in_scope(|| attention::attend(qkv, cache, heads, spans))
    }

    fn attend_backward(
        qkv: Rows,
        heads: Heads,
        spans: &Spans,
        attended: Attended<Self>,
        d_output: Rows,
    ) -> Rows {
        trace_span!("attend_backward")
            .in_scope(|| attention::attend_backward(qkv, heads, spans, attended, d_output))
    }

    fn add_sinks(attended: Attended<Self>, sinks: &Flat) -> Attended<Self> {
        trace_span!("add_sinks").in_scope(|| attention::add_sinks(attended, sinks))
    }

    fn short_conv(input: Rows, conv: &ShortConv<Self>) -> Rows {
        trace_span!("short_conv").in_scope(|| convolution::short_conv(input, conv))
    }

    fn short_conv_backward(input: Rows, conv: &ShortConv<Self>, d_output: Rows) -> Rows {
        trace_span!("short_conv_backward")
            .in_scope(|| convolution::short_conv_backward(input, conv, d_output))
    }

    fn cache_keys(cache: &mut Rows, qkv: Rows, heads: Heads, spans: &Spans) {
        trace_span!("cache_keys").in_scope(|| attention::cache_keys(cache, qkv, heads, spans));
    }

    fn delta_net(x: Rows, net: &DeltaNet<Self>, spans: &Spans) -> Rows {
        trace_span!("delta_net").in_scope(|| delta::delta_net(x, net, spans))
    }

    fn delta_net_backward(x: Rows, net: &DeltaNet<Self>, spans: &Spans, d_output: Rows) -> Rows {
        trace_span!("delta_net_backward").in_scope(|| delta::delta_net_backward(x, net, spans, d_output))
    }

    fn delta_net_cached(
        x: Rows,
        net: &DeltaNet<Self>,
        spans: &Spans,
        state: &mut DeltaState<Self>,
        slots: &[usize],
    ) -> Rows {
        trace_span!("delta_net_cached").in_scope(|| delta::delta_net_cached(x, net, spans, state, slots))
    }

    fn blend(rows: Rows, blend: &Blend<Self>) -> Rows {
        trace_span!("blend").in_scope(|| blend::blend(rows, blend))
    }

    fn blend_backward(rows: Rows, blend: &Blend<Self>, d_output: Rows) -> [Rows; 2] {
        trace_span!("blend_backward").in_scope(|| blend::blend_backward(rows, blend, d_output))
    }

    fn glu(gate_up: Rows, activation: Activation) -> Rows {
        trace_span!("glu").in_scope(|| glu::glu(gate_up, activation))
    }

    fn glu_backward(gate_up: Rows, activation: Activation, d_output: Rows) -> Rows {
        trace_span!("glu_backward").in_scope(|| glu::glu_backward(gate_up, activation, d_output))
    }

    fn log_probs(
        hidden: Rows,
        head: &Weight<Self>,
        targets: Tensor<Self, 1, Int>,
        softening: Softening,
        wants_gradient: bool,
    ) -> LogProbs<Self> {
        trace_span!("log_probs")
            .in_scope(|| log_probs::log_probs(hidden, head, targets, softening, wants_gradient))
    }

    fn divergence(
        student: &Logits<Self>,
        teacher: &Logits<Self>,
        settings: Divergence,
        gradient_tokens: Option<&[u32]>,
    ) -> Divergences<Self> {
        trace_span!("divergence")
            .in_scope(|| divergence::divergence(student, teacher, settings, gradient_tokens))
    }

    fn sum_of_squares(values: &Flat) -> Flat {
        trace_span!("sum_of_squares").in_scope(|| adamw::sum_of_squares(values))
    }

    fn adamw(parameters: &mut Flat, gradients: &mut Flat, moments: &mut Moments<Self>, settings: &AdamW) {
        trace_span!("adamw").in_scope(|| adamw::adamw(parameters, gradients, moments, settings));
    }

    fn adamw_8bit(
        parameters: &mut Flat,
        gradients: &mut Flat,
        moments: &mut PackedMoments<Self>,
        settings: &AdamW,
    ) {
        trace_span!("adamw_8bit").in_scope(|| adamw::adamw_8bit(parameters, gradients, moments, settings));
    }
}
