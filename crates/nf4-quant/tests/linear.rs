//! The module, on a backend with kernels and on one without. Nothing here asks more of one than `Backend`.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use burn::backend::Autodiff;
use burn::backend::autodiff::checkpoint::strategy::BalancedCheckpointing;
use burn::module::{AutodiffModule, Module, Param};
use burn::nn::Linear;
use burn::record::{BinBytesRecorder, HalfPrecisionSettings, NamedMpkBytesRecorder, Recorder};
use burn::tensor::backend::{AutodiffBackend, Backend};
use burn::tensor::{DType, Tensor, TensorData};
use burn_ndarray::NdArray;
use kernels::{Cpu, to_floats};
use nf4_quant::{Error, Nf4Linear, Nf4LinearRecord};

fn wavy<B: Backend, const D: usize>(shape: [usize; D], phase: f32) -> Tensor<B, D> {
    let values = (0..shape.iter().product()).map(|index| (index as f32 * 0.7 + phase).sin()).collect();
    Tensor::from_data(TensorData::new::<f32, _>(values, shape), &Default::default())
}

fn layer<B: Backend>([inputs, outputs]: [usize; 2], phase: f32) -> Nf4Linear<B> {
    let (weight, bias) = (wavy([inputs, outputs], phase), wavy([outputs], phase));
    Nf4Linear::quantize(&Linear { weight: Param::from_tensor(weight), bias: Some(Param::from_tensor(bias)) })
        .unwrap()
}

fn assert_close(found: Vec<f32>, expected: impl Iterator<Item = f64>) {
    let expected: Vec<f64> = expected.collect();
    let scale = expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
    assert_eq!(found.len(), expected.len());
    for (found, expected) in found.into_iter().zip(expected) {
        assert!((f64::from(found) - expected).abs() <= 2e-6 * scale, "{found}, expected {expected}");
    }
}

/// Holds the output and the input's gradient to sums in f64 over the host's decoding.
fn assert_computes_the_product<B: AutodiffBackend>(layer: Nf4Linear<B>) {
    let (matrix, bias) = (layer.weight.matrix(), layer.bias.as_ref().unwrap());
    let ([outputs, inputs], weights) = (matrix.dims(), matrix.dequantize());
    let (x, dy) = (wavy::<B, 3>([2, 3, inputs], 1.0).require_grad(), wavy::<B, 3>([2, 3, outputs], 2.0));
    let y = layer.forward(x.clone());
    let gradients = (y.clone() * dy.clone()).sum().backward();
    assert!(bias.grad(&gradients).is_none());
    assert_eq!(layer.valid().forward(x.clone().inner()).into_data(), y.to_data());

    let (dx, x, dy, bias) = (x.grad(&gradients).unwrap(), to_floats(x), to_floats(dy), to_floats(bias.val()));
    let term =
        |value: f32, row: usize, column: usize| f64::from(value) * f64::from(weights[row * inputs + column]);
    let output = |at: usize| {
        let products =
            (0..inputs).map(|column| term(x[at / outputs * inputs + column], at % outputs, column));
        products.sum::<f64>() + f64::from(bias[at % outputs])
    };
    let d_input =
        |at: usize| (0..outputs).map(|row| term(dy[at / inputs * outputs + row], row, at % inputs)).sum();
    assert_close(to_floats(y), (0..6 * outputs).map(output));
    assert_close(to_floats(dx), (0..6 * inputs).map(d_input));
}

fn on_any_backend<B: Backend>() {
    for dims in [[1, 1], [19, 7], [128, 65]] {
        assert_computes_the_product(layer::<Autodiff<B>>(dims, 0.3));
        assert_computes_the_product(layer::<B>(dims, 0.3).train::<Autodiff<B>>());
        assert_computes_the_product(layer::<B>(dims, 0.3).train::<Autodiff<B, BalancedCheckpointing>>());
    }
}

#[test]
fn the_product_and_its_input_gradient_are_right_however_the_layer_was_made() {
    on_any_backend::<NdArray>();
    on_any_backend::<Cpu>();
}

#[test]
fn quantising_keeps_burns_orientation_and_the_inputs_type() {
    // Every value is a level of NF4, so nothing is rounded.
    let weight = Param::from_data([[1.0, 0.0, -1.0], [0.0, 1.0, 1.0]], &Default::default());
    let dense = Linear::<Cpu> { weight, bias: None };
    let layer = Nf4Linear::quantize(&dense).unwrap();
    assert_eq!((layer.num_params(), layer.dequantize().weight.to_data()), (6, dense.weight.to_data()));
    for dtype in [DType::F64, DType::BF16] {
        let y = layer.forward(Tensor::<Cpu, 1>::from_data([2.0, 3.0], (&Default::default(), dtype)));
        assert_eq!((y.dtype(), to_floats(y)), (dtype, vec![2.0, 3.0, 1.0]));
    }
    let spoiled = Linear { weight: dense.weight.map(|weight| weight / 0.0), bias: None };
    assert!(matches!(Nf4Linear::quantize(&spoiled), Err(Error::NotFinite { .. })));
}

#[test]
fn a_record_holds_the_packed_weight_exactly_and_a_damaged_one_is_refused() {
    let (device, saved) = (Default::default(), layer::<NdArray>([128, 96], 0.3));
    let recorder = BinBytesRecorder::<HalfPrecisionSettings>::new();
    let bytes = recorder.record(saved.clone().into_record(), ()).unwrap();
    assert!(bytes.len() < 128 * 96 * 3 / 4, "{} bytes", bytes.len());
    let loaded = layer::<Cpu>([128, 96], 2.0).load_record(recorder.load(bytes, &device).unwrap());
    assert_eq!(to_floats(loaded.weight.product().decode(DType::F32)), saved.weight.matrix().dequantize());

    let recorder = NamedMpkBytesRecorder::<HalfPrecisionSettings>::new();
    let mut bytes = recorder.record(saved.into_record(), ()).unwrap();
    let name = bytes.windows(7).position(|word| word == b".absmax").unwrap();
    bytes[name] = b'_';
    let error = recorder.load::<Nf4LinearRecord<Cpu>>(bytes, &device).err().unwrap();
    assert!(error.to_string().contains("`absmax` is missing"), "{error}");
}

thread_local! {
    /// The bytes that this thread has allocated and not freed, and the most that they have been.
    static HELD: Cell<[isize; 2]> = const { Cell::new([0; 2]) };
}

struct Counting;

fn count(change: isize) {
    let [held, most] = HELD.get();
    HELD.set([held + change, most.max(held + change)]);
}

// SAFETY: every call goes to the system's allocator as it came, and counting allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        count(layout.size() as isize);
        // SAFETY: the caller's promises are the same.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        count(-(layout.size() as isize));
        // SAFETY: the caller's promises are the same.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// What a forward pass leaves on the tape, and the most that it held, in decoded weights.
fn memory<B: AutodiffBackend>(layer: Nf4Linear<B>) -> [f64; 2] {
    let x = wavy::<B, 2>([1, 512], 0.0).require_grad();
    HELD.set([0; 2]);
    let _output = layer.forward(x);
    HELD.get().map(|bytes| bytes as f64 / (4.0 * 512.0 * 512.0))
}

#[test]
fn the_tape_holds_no_decoded_weight() {
    let direct = layer::<Autodiff<NdArray>>([512, 512], 0.3);
    let [kept, _] = memory(direct.valid().train::<Autodiff<NdArray>>());
    assert!(kept < 0.02, "{kept}");
    // The documented exception, which shows that the count sees a weight.
    assert!(memory(direct)[0] > 0.99);
}

#[test]
fn a_backend_with_kernels_never_decodes_the_whole_weight() {
    let [_, direct] = memory(layer::<Autodiff<Cpu>>([512, 512], 0.3));
    let [_, moved] = memory(layer::<Cpu>([512, 512], 0.3).train::<Autodiff<Cpu>>());
    assert!(direct < 0.5 && moved < 0.5, "{direct} and {moved}");
}
