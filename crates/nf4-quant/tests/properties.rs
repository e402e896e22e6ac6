//! What holds for any matrix: of odd shapes, with blocks of very different sizes, and with zeros.

use burn::module::Module;
use burn::tensor::{DType, TensorData};
use burn_ndarray::NdArray;
use kernels::to_floats;
use nf4_quant::{Nf4Linear, Nf4Matrix};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const BLOCK: usize = Nf4Matrix::BLOCK;

fn matrices() -> impl Strategy<Value = (Vec<f32>, [usize; 2])> {
    // The second kind has more than the 256 blocks that share a scale of scales.
    let dims = prop_oneof![7 => [1..12usize, 1..140], 1 => [120..135usize, 127..140]];
    (dims, -12..12i32).prop_flat_map(|(dims, exponent)| {
        let count = dims[0] * dims[1];
        let sizes =
            prop::collection::vec(prop_oneof![1 => Just(0.0), 9 => 0.01..1f32], count.div_ceil(BLOCK));
        (prop::collection::vec(-1.0..1f32, count), sizes).prop_map(move |(values, sizes)| {
            let scaled = |(at, value): (usize, f32)| value * sizes[at / BLOCK] * 10f32.powi(exponent);
            (values.into_iter().enumerate().map(scaled).collect(), dims)
        })
    })
}

fn quantize(values: &[f32], dims: [usize; 2]) -> Nf4Matrix {
    Nf4Matrix::quantize(&TensorData::new(values.to_vec(), dims)).unwrap()
}

fn codes(matrix: &Nf4Matrix) -> Vec<u8> {
    let bytes = matrix.to_bitsandbytes().remove(0).1;
    let codes = bytes.as_bytes().iter().flat_map(|byte| [byte >> 4, byte & 15]);
    codes.take(matrix.dims().iter().product()).collect()
}

fn largest(values: &[f32]) -> f32 {
    values.iter().fold(0.0, |largest, value| value.abs().max(largest))
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 64,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn each_weight_takes_the_nearest_level((values, dims) in matrices()) {
        for (block, codes) in values.chunks(BLOCK).zip(codes(&quantize(&values, dims)).chunks(BLOCK)) {
            let scale = f64::from(largest(block)).max(f64::MIN_POSITIVE);
            for (value, code) in block.iter().zip(codes) {
                let distances = Nf4Matrix::LEVELS.map(|level| (f64::from(*value) / scale - f64::from(level)).abs());
                prop_assert!(distances.iter().all(|other| distances[usize::from(*code)] <= other + 3e-7));
            }
        }
    }

    #[test]
    fn each_weight_comes_back_within_half_the_widest_step((values, dims) in matrices()) {
        let decoded = quantize(&values, dims).dequantize();
        prop_assert_eq!(decoded.len(), values.len());
        for (block, decoded) in values.chunks(BLOCK).zip(decoded.chunks(BLOCK)) {
            // The widest step is from -1 to -0.696. A scale's own widest is 0.9/64 of the largest one.
            let bound = 0.152 * largest(block) + 0.0071 * largest(&values);
            for (value, back) in block.iter().zip(decoded) {
                prop_assert!((value - back).abs() <= bound && (*value != 0.0 || *back == 0.0));
            }
        }
    }

    #[test]
    fn bitsandbytes_tensors_read_back_whole((values, dims) in matrices()) {
        let matrix = quantize(&values, dims);
        prop_assert_eq!(Nf4Matrix::from_bitsandbytes(matrix.to_bitsandbytes()).unwrap(), matrix);
    }

    #[test]
    fn stochastic_rounding_lands_on_levels_that_quantising_keeps((mut values, dims) in matrices(), draw in 0.0..1f32) {
        Nf4Matrix::round_stochastically(&mut values, |_| draw);
        for (block, codes) in values.chunks(BLOCK).zip(codes(&quantize(&values, dims)).chunks(BLOCK)) {
            for (value, code) in block.iter().zip(codes) {
                let level = Nf4Matrix::LEVELS[usize::from(*code)] * largest(block);
                prop_assert!((level - value).abs() <= 3e-7 * largest(block));
            }
        }
    }

    #[test]
    fn plain_operations_decode_as_the_host_does((values, dims) in matrices()) {
        let layer = Nf4Linear::<NdArray>::new(quantize(&values, dims), None, &Default::default());
        prop_assert_eq!(layer.num_params(), values.len());
        prop_assert_eq!(to_floats(layer.weight.product().decode(DType::F32)), layer.weight.matrix().dequantize());
    }
}
