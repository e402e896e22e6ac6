//! The hand-written backward passes, under `Autodiff`, against finite differences.

use burn::backend::Autodiff;
use burn::tensor::{DType, Tensor};
use kernels::ops::{self, Ops};
use kernels::{
    Activation, Cpu, DeltaHeads, DeltaNet, Dropout, Heads, LowRank, Norm, Part, Rotary, ShortConv, Softening,
    Span, Spans, Weight, floats, indices, to_floats,
};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

type Tracked = Autodiff<Cpu>;

fn random<B: Ops, const D: usize>(seed: u64, shape: [usize; D]) -> Tensor<B, D> {
    let mut rng = StdRng::seed_from_u64(seed);
    let values = (0..shape.iter().product()).map(|_| rng.random_range(-1.0..1.0)).collect();
    floats(values, shape, DType::F32, &Default::default())
}

/// Compares the gradient of a random sum of `operation`'s output with central differences.
fn assert_gradient(shape: [usize; 2], operation: impl Fn(Tensor<Tracked, 2>) -> Tensor<Tracked, 2>) {
    let loss = |x| {
        let output = operation(x);
        (random(100, output.dims()) * output).sum()
    };
    let x = random::<Tracked, 2>(101, shape).require_grad();
    let gradient = to_floats(x.grad(&loss(x.clone()).backward()).unwrap());
    let values = to_floats(x);
    for (index, found) in gradient.iter().enumerate() {
        let at = |step: f32| {
            let mut moved = values.clone();
            moved[index] += step;
            loss(floats(moved, shape, DType::F32, &Default::default())).into_scalar()
        };
        let expected = (at(5e-3) - at(-5e-3)) / 1e-2;
        assert!((found - expected).abs() < 5e-4, "element {index}: {found}, expected {expected}");
    }
    assert!(gradient.iter().any(|value| value.abs() > 0.1));
}

fn parts() -> Vec<Part<Cpu>> {
    let adapter = LowRank::new(1, 2, 0.7).with_dropout(Some(Dropout::new(0.3, &[1])));
    vec![
        Part::new(Weight::Dense(random(1, [3, 5])), Some(random(2, [3]))).with_low_rank(Some(adapter)),
        Part::new(Weight::Dense(random(3, [2, 5])), None),
        Part::new(Weight::Dense(random(4, [4, 5])), None).with_low_rank(Some(LowRank::new(17, 1, 2.0))),
    ]
}

#[test]
fn linear_by_its_input() {
    assert_gradient([4, 5], |x| ops::linear(x, parts(), Some(random(5, [26]))).0);
    assert_gradient([4, 5], |x| ops::linear(x, vec![parts().remove(1)], None).0);
}

#[test]
fn linear_by_its_factors() {
    assert_gradient([1, 26], |factors| {
        ops::linear(random(5, [4, 5]), parts(), Some(factors.flatten(0, 1))).0
    });
}

#[test]
fn rms_norm_with_its_residual() {
    let norm = Norm { weight: random(1, [6]), epsilon: 0.01 };
    assert_gradient([3, 12], |both| {
        let (x, addend) = (both.clone().narrow(1, 0, 6), both.narrow(1, 6, 6));
        Tensor::cat(ops::rms_norm(x, Some(addend), &norm).to_vec(), 1)
    });
}

#[test]
fn rope_with_and_without_norms() {
    let (heads, rotary) = (Heads::new(2, 1, 6), Rotary::new(&[0, 3, 50], &[1.0, 0.1], &Default::default()));
    assert_gradient([3, 24], |qkv| ops::rope(qkv, heads, &rotary));
    let rotary = rotary.with_norms(random(1, [6]), random(2, [6]), 0.01);
    assert_gradient([3, 24], |qkv| ops::rope(qkv, heads, &rotary));
}

#[test]
fn attention_with_a_shared_prefix() {
    let spans = Spans::new(vec![
        Span::new(0..2),
        Span::new(2..4).after(0..2),
        Span::new(4..5).after(0..2),
        Span::new(5..7),
    ]);
    assert_gradient([7, 24], |qkv| ops::attention(qkv, Heads::new(4, 2, 3), &spans, None).0);
    let (heads, sinks) = (Heads::new(4, 2, 3).within(Some(2)), random(1, [4]));
    assert_gradient([7, 24], |qkv| ops::attention(qkv, heads, &spans, Some(&sinks)).0);
}

#[test]
fn delta_net_with_a_shared_prefix() {
    let heads = DeltaHeads::new([1, 3], [2, 2], 3);
    let net = DeltaNet {
        heads,
        convolution: random(1, [3, heads.channels()]) + 1.0,
        decay_rates: random(2, [2]).abs(),
        decay_biases: random(3, [2]),
        norm: Norm { weight: random(4, [2]) + 2.0, epsilon: 0.1 },
    };
    let spans = Spans::new(vec![Span::new(0..3), Span::new(3..5).after(0..2), Span::new(5..6).after(0..3)]);
    assert_gradient([6, heads.width()], |x| ops::delta_net(x + 1.0, &net, &spans));
}

#[test]
fn short_conv_with_a_shared_prefix() {
    let spans = Spans::new(vec![Span::new(0..3), Span::new(3..5).after(0..3), Span::new(5..6).after(0..3)]);
    let conv = ShortConv::new(random(1, [3, 2]), &spans.previous_rows());
    assert_gradient([6, 6], |x| ops::short_conv(x, &conv));
}

#[test]
fn glu() {
    for activation in
        [Activation::Silu, Activation::GeluTanh, Activation::ClampedSilu { slope: 1.7, limit: 1.2 }]
    {
        assert_gradient([3, 8], |gate_up| ops::glu(gate_up * 2.0, activation));
    }
}

#[test]
fn log_probs() {
    let (head, targets) = (Weight::Dense(random(1, [9, 4])), indices(&[0, 8, 3], &Default::default()));
    assert_gradient([3, 4], |hidden| ops::log_probs(hidden, &head, targets.clone(), 0.8).unsqueeze());
    let capped = Softening { temperature: 0.8, cap: Some(0.7) };
    assert_gradient([3, 4], |hidden| ops::log_probs(hidden, &head, targets.clone(), capped).unsqueeze());
}
