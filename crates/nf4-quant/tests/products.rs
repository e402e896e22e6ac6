//! Products with packed weights, against plain products with the decoded ones.

use burn::backend::Autodiff;
use burn::tensor::{DType, Tensor, TensorData};
use kernels::cpu::Isa;
use kernels::{Cpu, Part, floats, ops, to_floats};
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

/// One-hot rows pick out single weights, so this holds each expanded value to `dequantize`'s, bit for bit. Where the
/// product's type is a 16-bit integer, the value is first moved by up to half of that integer's unit.
#[test]
fn a_product_multiplies_by_the_decoded_weights_rounded_to_its_type() {
    let (mut rng, device, [outputs, inputs]) = (StdRng::seed_from_u64(0), Default::default(), [147, 192]);
    let matrix =
        Nf4Matrix::quantize(&TensorData::new(random(&mut rng, outputs * inputs), [outputs, inputs])).unwrap();
    let decoded = floats::<Cpu, 2>(matrix.dequantize(), [outputs, inputs], DType::F32, &device).transpose();
    let part = Part::new(Cpu::nf4_weight(matrix, &device), None);
    for isa in Isa::available() {
        isa.choose();
        for (dtype, rows) in [(DType::F32, 1), (DType::BF16, 1), (DType::F32, 192), (DType::BF16, 16)] {
            let ones = Tensor::<Cpu, 2>::eye(inputs, &device).cast(dtype).split(rows, 0);
            let found = ones.into_iter().map(|x| ops::linear(x, vec![part.clone()], None).0).collect();
            let in_integers = dtype == DType::BF16 && isa.multiplies_integers();
            // A row as long as its blocks' scales allow, which are about 1, has a length of 65,000 units.
            let half_unit = if in_integers { 0.505 * (inputs as f32).sqrt() / 65_000.0 } else { 0.0 };
            let [least, most] =
                [-half_unit, half_unit].map(|by| to_floats((decoded.clone() + by).cast(dtype)));
            let found = to_floats(Tensor::cat(found, 0));
            assert_eq!(found.len(), least.len());
            assert!(
                (0..found.len()).all(|at| (least[at]..=most[at]).contains(&found[at])),
                "{isa} {dtype:?} {rows}"
            );
        }
    }
}

#[test]
fn a_row_s_product_does_not_depend_on_the_other_rows() {
    let (mut rng, device) = (StdRng::seed_from_u64(0), Default::default());
    for [outputs, inputs] in [[1, 64], [15, 128], [17, 2112], [63, 65], [127, 192], [129, 64], [321, 320]] {
        let weights = TensorData::new(random(&mut rng, outputs * inputs), [outputs, inputs]);
        let part = Part::new(Cpu::nf4_weight(Nf4Matrix::quantize(&weights).unwrap(), &device), None);
        for isa in Isa::available() {
            isa.choose();
            for dtype in [DType::F32, DType::BF16] {
                let x = floats::<Cpu, 2>(random(&mut rng, 33 * inputs), [33, inputs], dtype, &device);
                let first =
                    |rows| to_floats(ops::linear(x.clone().narrow(0, 0, rows), vec![part.clone()], None).0);
                let whole = first(33);
                for rows in [1, 2, 3, 4, 5, 6, 7, 8, 9, 16, 32] {
                    assert!(
                        first(rows) == whole[..rows * outputs],
                        "{isa} {dtype:?}: {rows} rows by {outputs}x{inputs}"
                    );
                }
            }
        }
    }
}
