//! The GPU kernels: in CubeCL for CUDA and wgpu alike, and the hottest again in CUDA C++.
//!
//! Nothing here waits for the device, unless `tracing` spans of this crate are enabled at the trace
//! level: then each span does, so that its duration is that of its kernels. Events at that level give
//! each operand's size, as `operand_bytes`.

mod adamw;
mod attention;
mod blend;
mod convolution;
mod copy;
#[cfg(feature = "cuda")]
pub mod cuda;
mod delta;
mod gate;
mod glu;
// `#[cube]` generates undocumented items beside each public one.
#[allow(missing_docs)]
pub mod grid;
mod linear;
mod lists;
mod log_probs;
mod low_rank;
#[allow(missing_docs)]
pub mod matrix;
mod norm;
#[cfg(feature = "cuda")]
mod pieces;
pub mod pool;
mod product;
mod rope;
pub mod switches;
mod tile;
mod uploaded;

use burn::tensor::{DType, Int, Tensor, TensorPrimitive};
use burn_cubecl::{CubeBackend, CubeRuntime};
use cubecl::prelude::ComputeClient;
use tracing::span::EnteredSpan;

use crate::tensors::update;
use crate::{
    Activation, AdamW, Attended, Balance, Blend, DeltaNet, DeltaState, ExpertProjection, Heads, Kernels,
    LogProbs, Moments, Norm, Projected, Projection, Rotary, Router, Routing, ShortConv, Softening, Spans,
    Weight, reference,
};
use matrix::Matrix;
use switches::enabled;
use tile::{Engine, Tiling};

/// A GPU backend, named in full so that no other crate's features can wrap it in `Fusion`.
/// Booleans are 32 bits wide because WGSL has no bytes.
pub type Gpu<R> = CubeBackend<R, f32, i32, u32>;

/// Changes whenever the kernels do. cubecl's cache of compiled kernels does not notice that itself.
pub const SOURCES: &str = env!("GPU_SOURCES_HASH");

/// The instructions that attention and the adapters use on this device: [`switches::MMA`],
/// [`switches::CMMA`], or none but plain arithmetic.
pub fn tensor_cores<R: CubeRuntime>(device: &R::Device, dtype: DType) -> Option<&'static str> {
    match Tiling::new(&R::client(device), dtype).engine {
        Engine::Mma => Some(switches::MMA),
        Engine::Cmma => Some(switches::CMMA),
        Engine::Scalar => None,
    }
}

/// A span that holds the work queued while it is open, and no other.
struct Timed<R: CubeRuntime> {
    client: ComputeClient<R>,
    _span: EnteredSpan,
}

impl<R: CubeRuntime> Timed<R> {
    fn new(client: &ComputeClient<R>, span: tracing::Span) -> Option<Self> {
        (!span.is_disabled()).then(|| {
            Self::wait(client);
            Self { client: client.clone(), _span: span.entered() }
        })
    }

    /// Waiting takes the stream's errors, which a later read would otherwise have panicked on.
    fn wait(client: &ComputeClient<R>) {
        if !std::thread::panicking() {
            cubecl::future::block_on(client.sync()).expect("the device ran its kernels");
        }
    }
}

impl<R: CubeRuntime> Drop for Timed<R> {
    fn drop(&mut self) {
        Self::wait(&self.client);
    }
}

macro_rules! timed {
    ($client:expr, $name:literal) => {
        $crate::cube::Timed::new($client, tracing::trace_span!($name))
    };
}
use timed;

/// Returns the reference's result if the kernel is turned off. Otherwise opens the kernel's span.
macro_rules! enter {
    ($operand:expr, $name:literal, $reference:expr) => {
        let _span = timed!(&$operand.clone().into_primitive().tensor().client, $name);
        if !enabled($name) {
            return $reference;
        }
    };
}

/// Returns the result of a kernel in CUDA C++, if it takes these operands.
macro_rules! try_cuda {
    ($($call:tt)*) => {
        #[cfg(feature = "cuda")]
        if let Some(result) = cuda::$($call)* {
            return result;
        }
    };
}

/// A view through which a kernel may change `tensor`, which no other tensor then shares.
fn in_place<R: CubeRuntime, const D: usize>(tensor: &mut Tensor<Gpu<R>, D>) -> Matrix<R> {
    update(tensor, |tensor| {
        Tensor::from_primitive(TensorPrimitive::Float(unshared(tensor.into_primitive().tensor())))
    });
    Matrix::new(tensor.clone())
}

/// The same for integers.
fn codes_in_place<R: CubeRuntime>(codes: &mut Tensor<Gpu<R>, 1, Int>) -> Matrix<R> {
    let placeholder = Tensor::empty([1], (&codes.device(), codes.dtype()));
    *codes = Tensor::from_primitive(unshared(std::mem::replace(codes, placeholder).into_primitive()));
    Matrix::from_primitive(codes.clone().into_primitive())
}

fn unshared<R: CubeRuntime>(
    tensor: burn_cubecl::tensor::CubeTensor<R>,
) -> burn_cubecl::tensor::CubeTensor<R> {
    burn_cubecl::kernel::into_contiguous_aligned(if tensor.handle.can_mut() { tensor } else { tensor.copy() })
}

fn flat<R: CubeRuntime>(row: Matrix<R>) -> Tensor<Gpu<R>, 1> {
    Tensor::from_primitive(TensorPrimitive::Float(row.into_flat()))
}

/// Generic, so that the kernels and burn's products are compiled only in the crate that names a runtime. That crate
/// need not be optimised as far as this one, whose CPU kernels must be.
impl<R: CubeRuntime> Kernels for Gpu<R> {
    fn project(x: Tensor<Self, 2>, projection: &Projection<Self>) -> Projected<Self> {
        enter!(x, "project", reference::project(x, projection));
        let (output, reduced) = linear::forward(&Matrix::new(x), projection);
        Projected { output: output.into_tensor(), reduced: reduced.map(Matrix::into_tensor) }
    }

    fn reduce(x: Tensor<Self, 2>, projection: &Projection<Self>) -> Option<Tensor<Self, 2>> {
        enter!(x, "project", reference::project(x, projection).reduced);
        linear::reduce(&Matrix::new(x), projection).map(Matrix::into_tensor)
    }

    fn project_backward(
        x: Tensor<Self, 2>,
        projection: &Projection<Self>,
        reduced: Option<Tensor<Self, 2>>,
        d_output: Tensor<Self, 2>,
        gradients: &mut Tensor<Self, 1>,
        wants_input: bool,
    ) -> Option<Tensor<Self, 2>> {
        enter!(
            x,
            "project_backward",
            reference::project_backward(x, projection, reduced, d_output, gradients, wants_input)
        );
        let (x, reduced, d_output) = (Matrix::new(x), reduced.map(Matrix::new), Matrix::new(d_output));
        linear::backward(&x, projection, reduced, d_output, &in_place(gradients), wants_input)
            .map(Matrix::into_tensor)
    }

    fn rms_norm(
        x: Tensor<Self, 2>,
        addend: Option<Tensor<Self, 2>>,
        norm: &Norm<Self>,
    ) -> [Tensor<Self, 2>; 2] {
        enter!(x, "rms_norm", reference::rms_norm(x, addend, norm));
        norm::forward(Matrix::new(x), addend.map(Matrix::new), norm).map(Matrix::into_tensor)
    }

    fn rms_norm_backward(
        sum: Tensor<Self, 2>,
        norm: &Norm<Self>,
        d_normed: Tensor<Self, 2>,
        d_sum: Option<Tensor<Self, 2>>,
    ) -> Tensor<Self, 2> {
        enter!(sum, "rms_norm_backward", reference::rms_norm_backward(sum, norm, d_normed, d_sum));
        norm::backward(&Matrix::new(sum), norm, Matrix::new(d_normed), d_sum.map(Matrix::new)).into_tensor()
    }

    fn rope(qkv: Tensor<Self, 2>, heads: Heads, rotary: &Rotary<Self>) -> Tensor<Self, 2> {
        enter!(qkv, "rope", reference::rope(qkv, heads, rotary));
        rope::forward(Matrix::new(qkv), heads, rotary).into_tensor()
    }

    fn rope_backward(
        input: Option<Tensor<Self, 2>>,
        heads: Heads,
        rotary: &Rotary<Self>,
        d_output: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        enter!(d_output, "rope_backward", reference::rope_backward(input, heads, rotary, d_output));
        rope::backward(input.map(Matrix::new), heads, rotary, Matrix::new(d_output)).into_tensor()
    }

    fn attend(
        qkv: Tensor<Self, 2>,
        cache: Option<&Tensor<Self, 2>>,
        heads: Heads,
        spans: &Spans,
    ) -> Attended<Self> {
        enter!(qkv, "attend", reference::attend(qkv, cache, heads, spans));
        let keys = cache.cloned().map(Matrix::new);
        match attention::forward(&Matrix::new(qkv.clone()), keys.as_ref(), heads, spans) {
            Some([output, totals]) => {
                Attended { output: output.into_tensor(), log_sum_exp: totals.into_tensor() }
            }
            None => reference::attend(qkv, cache, heads, spans),
        }
    }

    fn attend_backward(
        qkv: Tensor<Self, 2>,
        heads: Heads,
        spans: &Spans,
        attended: Attended<Self>,
        d_output: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        enter!(qkv, "attend_backward", reference::attend_backward(qkv, heads, spans, attended, d_output));
        let [input, output, totals, upstream] =
            [&qkv, &attended.output, &attended.log_sum_exp, &d_output].map(|it| Matrix::new(it.clone()));
        match attention::backward(&input, heads, spans, [output, totals], upstream) {
            Some(d_qkv) => d_qkv.into_tensor(),
            None => reference::attend_backward(qkv, heads, spans, attended, d_output),
        }
    }

    fn add_sinks(attended: Attended<Self>, sinks: &Tensor<Self, 1>) -> Attended<Self> {
        enter!(sinks, "add_sinks", reference::add_sinks(attended, sinks));
        let both = [attended.output, attended.log_sum_exp].map(Matrix::new);
        let [output, log_sum_exp] =
            attention::add_sinks(both, Matrix::new(sinks.clone())).map(Matrix::into_tensor);
        Attended { output, log_sum_exp }
    }

    fn short_conv(input: Tensor<Self, 2>, conv: &ShortConv<Self>) -> Tensor<Self, 2> {
        enter!(input, "short_conv", reference::short_conv(input, conv));
        convolution::forward(Matrix::new(input), conv).into_tensor()
    }

    fn short_conv_backward(
        input: Tensor<Self, 2>,
        conv: &ShortConv<Self>,
        d_output: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        enter!(input, "short_conv_backward", reference::short_conv_backward(input, conv, d_output));
        convolution::backward(Matrix::new(input), conv, Matrix::new(d_output)).into_tensor()
    }

    fn cache_keys(cache: &mut Tensor<Self, 2>, qkv: Tensor<Self, 2>, heads: Heads, spans: &Spans) {
        enter!(qkv, "cache_keys", reference::cache_keys(cache, qkv, heads, spans));
        attention::cache_keys(&in_place(cache), &Matrix::new(qkv), heads, spans);
    }

    fn delta_net(x: Tensor<Self, 2>, net: &DeltaNet<Self>, spans: &Spans) -> Tensor<Self, 2> {
        enter!(x, "delta_net", reference::delta_net(x, net, spans));
        delta::Layer::new(Matrix::new(x), net, spans).forward(spans).into_tensor()
    }

    fn delta_net_backward(
        x: Tensor<Self, 2>,
        net: &DeltaNet<Self>,
        spans: &Spans,
        d_output: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        enter!(x, "delta_net_backward", reference::delta_net_backward(x, net, spans, d_output));
        let layer = delta::Layer::new(Matrix::new(x), net, spans);
        layer.backward(spans, Matrix::new(d_output)).into_tensor()
    }

    fn delta_net_cached(
        x: Tensor<Self, 2>,
        net: &DeltaNet<Self>,
        spans: &Spans,
        state: &mut DeltaState<Self>,
        slots: &[usize],
    ) -> Tensor<Self, 2> {
        enter!(x, "delta_net_cached", reference::delta_net_cached(x, net, spans, state, slots));
        let (layer, state) =
            (delta::Layer::new(Matrix::new(x), net, spans), [&mut state.memory, &mut state.recent]);
        layer.forward_cached(spans, state.map(in_place), slots).into_tensor()
    }

    // The three share a switch, since each reads what the one before it made.
    fn route(logits: Tensor<Self, 2>, router: Router) -> Routing<Self> {
        enter!(logits, "route", reference::route(logits, router));
        try_cuda!(routing::route(&logits, router));
        reference::route(logits, router)
    }

    fn add_loads(balance: &mut Balance<Self>, routing: &Routing<Self>) {
        let _span = timed!(&routing.tokens.clone().into_primitive().client, "route");
        try_cuda!(routing::add_loads(balance, routing));
        reference::add_loads(balance, routing);
    }

    fn route_backward(
        routing: &Routing<Self>,
        d_weights: Tensor<Self, 2>,
        balance: Option<&Balance<Self>>,
    ) -> Tensor<Self, 2> {
        enter!(d_weights, "route", reference::route_backward(routing, d_weights, balance));
        try_cuda!(routing::backward(routing, &d_weights, balance));
        reference::route_backward(routing, d_weights, balance)
    }

    #[cfg(feature = "cuda")]
    fn experts(matrices: Vec<Weight<Self>>, device: &Self::Device) -> crate::Experts<Self> {
        cuda::experts::with_addresses(crate::Experts::new(matrices), device)
    }

    // So do these two.
    fn project_experts(x: Tensor<Self, 2>, projection: &ExpertProjection<Self>) -> Projected<Self> {
        enter!(x, "project_experts", reference::project_experts(x, projection));
        try_cuda!(experts::forward(&x, projection));
        reference::project_experts(x, projection)
    }

    fn project_experts_backward(
        x: Tensor<Self, 2>,
        projection: &ExpertProjection<Self>,
        reduced: Option<Tensor<Self, 2>>,
        d_output: Tensor<Self, 2>,
        gradients: &mut Tensor<Self, 1>,
    ) -> Tensor<Self, 2> {
        enter!(
            x,
            "project_experts",
            reference::project_experts_backward(x, projection, reduced, d_output, gradients)
        );
        try_cuda!(experts::backward(&x, projection, reduced.as_ref(), &d_output, || in_place(gradients)));
        reference::project_experts_backward(x, projection, reduced, d_output, gradients)
    }

    fn blend(rows: Tensor<Self, 2>, blend: &Blend<Self>) -> Tensor<Self, 2> {
        enter!(rows, "blend", reference::blend(rows, blend));
        blend::forward(&Matrix::new(rows), blend).into_tensor()
    }

    fn blend_backward(
        rows: Tensor<Self, 2>,
        blend: &Blend<Self>,
        d_output: Tensor<Self, 2>,
    ) -> [Tensor<Self, 2>; 2] {
        enter!(rows, "blend_backward", reference::blend_backward(rows, blend, d_output));
        blend::backward(&Matrix::new(rows), blend, Matrix::new(d_output)).map(Matrix::into_tensor)
    }

    fn gate(x: Tensor<Self, 2>, logits: Tensor<Self, 2>) -> Tensor<Self, 2> {
        enter!(x, "gate", reference::gate(x, logits));
        gate::forward(&Matrix::new(x), &Matrix::new(logits)).into_tensor()
    }

    fn gate_backward(
        x: Tensor<Self, 2>,
        logits: Tensor<Self, 2>,
        d_output: Tensor<Self, 2>,
    ) -> [Tensor<Self, 2>; 2] {
        enter!(x, "gate_backward", reference::gate_backward(x, logits, d_output));
        gate::backward(&Matrix::new(x), &Matrix::new(logits), Matrix::new(d_output)).map(Matrix::into_tensor)
    }

    fn glu(gate_up: Tensor<Self, 2>, activation: Activation) -> Tensor<Self, 2> {
        enter!(gate_up, "glu", reference::glu(gate_up, activation));
        glu::forward(&Matrix::new(gate_up), activation).into_tensor()
    }

    fn glu_backward(
        gate_up: Tensor<Self, 2>,
        activation: Activation,
        d_output: Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        enter!(gate_up, "glu_backward", reference::glu_backward(gate_up, activation, d_output));
        glu::backward(Matrix::new(gate_up), activation, Matrix::new(d_output)).into_tensor()
    }

    fn log_probs(
        hidden: Tensor<Self, 2>,
        head: &Weight<Self>,
        targets: Tensor<Self, 1, Int>,
        softening: Softening,
        wants_gradient: bool,
    ) -> LogProbs<Self> {
        enter!(hidden, "log_probs", reference::log_probs(hidden, head, targets, softening, wants_gradient));
        let (head, hidden) = (Matrix::new(head.decode(hidden.dtype())), Matrix::new(hidden));
        let targets = Matrix::from_primitive(targets.into_primitive());
        let ([values, best], gradients) =
            log_probs::forward(&hidden, &head, targets, softening, wants_gradient);
        LogProbs { values: flat(values), best: flat(best), d_hidden: gradients.map(Matrix::into_tensor) }
    }

    #[cfg(feature = "cuda")]
    fn draw(logits: Tensor<Self, 2>, draws: &[crate::Draw]) -> Vec<Option<crate::Drawn>> {
        enter!(logits, "draw", reference::draw(logits, draws));
        cuda::draw(&Matrix::new(logits.clone()), draws).unwrap_or_else(|| reference::draw(logits, draws))
    }

    #[cfg(feature = "cuda")]
    fn replayed(
        replays: &mut crate::Replays,
        pass: &crate::DecodingPass<Self>,
        run: &mut dyn FnMut() -> Tensor<Self, 2>,
    ) -> Tensor<Self, 2> {
        replays.recordings.run(pass, &mut || Matrix::new(run())).into_tensor()
    }

    fn multiply(a: Tensor<Self, 2>, b: Tensor<Self, 2>) -> Tensor<Self, 2> {
        let (a, b) = (Matrix::new(a), Matrix::new(b));
        let output = a.empty_rows(b.columns());
        product::backward(&a, &b, &product::Addends::none(), &output);
        output.into_tensor()
    }

    fn sum_along(x: Tensor<Self, 2>, axis: usize) -> Tensor<Self, 2> {
        use burn_cubecl::kernel::reduce::{KernelReduceStrategy, reduce_dim};
        use cubek::reduce::components::instructions::ReduceOperationConfig;

        let x = x.into_primitive().tensor();
        let sums = reduce_dim(x, None, axis, KernelReduceStrategy::Unspecified, ReduceOperationConfig::Sum);
        Tensor::from_primitive(TensorPrimitive::Float(sums.expect("the device can add")))
    }

    fn sum(values: Tensor<Self, 1>) -> Tensor<Self, 1> {
        Self::sum_along(values.unsqueeze(), 1).reshape([1])
    }

    fn sum_of_squares(values: &Tensor<Self, 1>) -> Tensor<Self, 1> {
        enter!(values, "sum_of_squares", reference::sum_of_squares(values));
        flat(adamw::sum_of_squares(Matrix::new(values.clone())))
    }

    fn adamw(
        parameters: &mut Tensor<Self, 1>,
        gradients: &mut Tensor<Self, 1>,
        moments: &mut Moments<Self>,
        settings: &AdamW,
    ) {
        enter!(parameters, "adamw", reference::adamw(parameters, gradients, moments, settings));
        let buffers = [parameters, gradients, &mut moments.first, &mut moments.second].map(in_place);
        adamw::update(buffers.each_ref(), settings);
    }

    fn adamw_8bit(
        parameters: &mut Tensor<Self, 1>,
        gradients: &mut Tensor<Self, 1>,
        moments: &mut crate::PackedMoments<Self>,
        settings: &AdamW,
    ) {
        enter!(parameters, "adamw_8bit", reference::adamw_8bit(parameters, gradients, moments, settings));
        let codes = codes_in_place(&mut moments.codes);
        let [parameters, gradients, scales] = [parameters, gradients, &mut moments.scales].map(in_place);
        adamw::update_8bit([parameters, gradients, codes, scales], settings);
    }
}
