//! LoftQ's factors against a matrix whose singular values are known.

use burn::tensor::{DType, Tensor};
use kernels::{Cpu, floats, to_floats};
use lora::{Adapter, LinearShape, LoraConfig};

/// `Σ value·u·vᵀ`, over cosines of different frequencies, which are orthonormal.
fn matrix(values: &[f32]) -> Tensor<Cpu, 2> {
    let wave = |frequency: usize, index: usize, length: usize| {
        let angle = std::f32::consts::PI * (frequency + 1) as f32 * (index as f32 + 0.5) / length as f32;
        angle.cos() * (2.0 / length as f32).sqrt()
    };
    let element =
        |at: usize| (0..values.len()).map(|k| values[k] * wave(k, at / 12, 9) * wave(k, at % 12, 12)).sum();
    floats((0..9 * 12).map(element).collect(), [9, 12], DType::F32, &Default::default())
}

#[test]
fn the_factors_are_the_best_approximation_of_their_rank() {
    for (error, best) in
        [(&[5.0, 4.0, 3.0, 1.0, 0.5][..], &[5.0, 4.0, 3.0][..]), (&[2.0], &[2.0]), (&[], &[])]
    {
        let (config, layers) = (LoraConfig::new(3).with_alpha(7.0), [LinearShape::new("w", [9, 12])]);
        let mut adapter = Adapter::<Cpu>::new(config, &layers, 1, &Default::default()).unwrap();
        adapter.fit_errors(|_| Ok::<_, ()>(matrix(error))).unwrap();

        let a = adapter.factors().clone().narrow(0, 0, 36).reshape([3, 12]);
        let b = adapter.factors().clone().narrow(0, 36, 27).reshape([3, 9]).transpose();
        let difference = b.matmul(a.clone()) * (7.0 / 3.0) - matrix(best);
        assert!(to_floats(difference).iter().all(|value| value.abs() < 4e-6), "{error:?}");
        // A row of zeros in both factors would never get a gradient.
        assert!(to_floats(a.abs().sum_dim(1)).iter().all(|length| *length > 0.1), "{error:?}");
    }
}
