//! Products with packed weights, against plain products with the decoded ones.

use burn::backend::Autodiff;
use burn::tensor::{DType, Tensor, TensorData};
use kernels::cpu::Isa;
use kernels::{Cpu, Part, floats, ops};
use nf4_quant::{Nf4Backend, Nf4Matrix};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

fn random(rng: &mut StdRng, count: usize) -> Vec<f32> {
    (0..count).map(|_| rng.random_range(-1.0..1.0)).collect()
}

#[test]
fn the_product_and_its_input_gradient_match_the_decoded_weight() {
    let (mut rng, device) = (StdRng::seed_from_u64(0), Default::default());
    for isa in Isa::available() {
        isa.choose();
        for [outputs, inputs] in
            [[1, 1], [63, 65], [64, 64], [65, 63], [17, 2112], [900, 129], [81, 192], [2113, 128]]
        {
            let matrix =
                Nf4Matrix::quantize(&TensorData::new(random(&mut rng, outputs * inputs), [outputs, inputs]))
                    .unwrap();
            let decoded = floats::<Cpu, 2>(matrix.dequantize(), [outputs, inputs], DType::F32, &device);
            let part = Part::new(Cpu::nf4_weight(matrix, &device), None);
            for (dtype, tolerance) in [(DType::F32, 5e-6), (DType::BF16, 1e-2)] {
                let x = floats::<Autodiff<Cpu>, 2>(random(&mut rng, 7 * inputs), [7, inputs], dtype, &device)
                    .require_grad();
                let dy = floats::<Cpu, 2>(random(&mut rng, 7 * outputs), [7, outputs], dtype, &device);
                let (y, _) = ops::linear(x.clone(), vec![part.clone()], None);
                let dx = x.grad(&(y.clone() * Tensor::from_inner(dy.clone())).sum().backward()).unwrap();

                let expected_y = x.inner().cast(DType::F32).matmul(decoded.clone().transpose());
                for (found, expected) in
                    [(y.inner(), expected_y), (dx, dy.cast(DType::F32).matmul(decoded.clone()))]
                {
                    let error =
                        (found.cast(DType::F32) - expected.clone()).abs().max() / expected.abs().max();
                    assert!(error.into_scalar() < tolerance, "{isa} {dtype:?} {outputs}x{inputs}");
                }
            }
        }
    }
}
