//! Holds a backend's NF4 kernels to the host's encoder and decoder.

use burn::tensor::{DType, Tensor, TensorData};
use kernels::check::{Depth, ExpertWork, Outcome, attempt, packed_experts};
use kernels::{Cpu, LowRank, Part, Projection, Weight, floats, to_floats};

use crate::matrix::{BLOCK, Scales};
use crate::{Mxfp4Matrix, Nf4Backend, Nf4Matrix};

/// Values that vary within a block and between blocks, and are exact in every float type.
fn values(shape: [usize; 2], seed: usize) -> Vec<f32> {
    let value = |index: usize| {
        let hash = (index + seed).wrapping_mul(0x9e37_79b9).wrapping_mul(index | 1) >> 7;
        ((hash % 31) as f32 - 15.0) * (index / BLOCK % 7) as f32 / 256.0
    };
    (BLOCK..BLOCK + shape[0] * shape[1]).map(value).collect()
}

fn quantized(shape: [usize; 2], seed: usize, nested: bool) -> Nf4Matrix {
    let mut matrix =
        Nf4Matrix::quantize(&TensorData::new(values(shape, seed), shape)).expect("these are finite");
    if !nested {
        let blocks = 0..matrix.count().div_ceil(BLOCK);
        matrix.scales = Scales::Plain(blocks.map(|block| matrix.scales.of_block(block)).collect());
    }
    matrix
}

fn dense(matrix: &Nf4Matrix) -> Weight<Cpu> {
    Weight::Dense(floats(matrix.dequantize(), matrix.dims, DType::F32, &Default::default()))
}

/// Two weights side by side, as a layer multiplies by them. An odd count of rows gets adapters and a bias too.
fn product<B: Nf4Backend>(x: Tensor<B, 2>, weights: [Weight<B>; 2]) -> Vec<f32> {
    let ([tokens, inputs], mut end) = (x.dims(), 1);
    let flat = |count| floats(values([1, count], 4), [count], DType::F32, &x.device());
    let adapted = |(weight, rank): (Weight<B>, usize)| {
        let (offset, outputs) = (end, weight.dims()[0]);
        end += rank * (inputs + outputs);
        Part::new(weight, (rank == 3).then(|| flat(outputs)))
            .with_low_rank(Some(LowRank::new(offset, rank, 1.5)))
    };
    let parts = match tokens % 2 {
        0 => weights.map(|weight| Part::new(weight, None)).into(),
        _ => weights.into_iter().zip([18, 3]).map(adapted).collect(),
    };
    to_floats(B::project(x.clone(), &Projection::new(parts, Some(flat(end)))).output)
}

/// A weight's shape, whether its scales are nested, and the counts of rows that are multiplied by it.
fn cases(depth: Depth) -> Vec<([usize; 2], bool, &'static [usize])> {
    let mut cases = vec![([130, 256], true, &[1, 6, 21, 66][..])];
    if depth == Depth::Full {
        cases.extend([([1, 32], true, &[2][..]), ([7, 19], true, &[1]), ([33, 1056], false, &[8, 9])]);
        // Wide enough for blocks of every height on the largest card.
        cases.extend([([6401, 64], true, &[17, 63][..]), ([17, 2368], false, &[9, 64, 65])]);
    }
    cases
}

/// Runs `B`'s NF4 encoder on `device`. A case that panics fails.
pub fn check_encoder<B: Nf4Backend>(depth: Depth, device: &B::Device) -> Vec<Outcome> {
    let compare = |shape: [usize; 2], stored: DType| {
        let data = TensorData::new(values(shape, 2), shape).convert_dtype(stored);
        let found = || B::nf4_quantize(&data, device).map(|matrix| matrix.dequantize()).unwrap_or_default();
        let expected = Nf4Matrix::quantize(&data).expect("these are finite").dequantize();
        let case = format!("{shape:?} of {}", stored.name());
        Outcome::compare("nf4_encode", case, &attempt("nf4_encode", found), &expected, DType::F32)
    };
    let both = |shape| [DType::BF16, DType::F32].map(|stored| compare(shape, stored));
    cases(depth).into_iter().flat_map(|(shape, ..)| both(shape)).collect()
}

/// Runs the kernels that read `B`'s NF4 weights on `device`, for activations of `dtype`. A case that panics fails.
pub fn check<B: Nf4Backend>(depth: Depth, device: &B::Device, dtype: DType) -> Vec<Outcome> {
    let mut outcomes = Vec::new();
    let mut compare = |kernel, case: String, found: &dyn Fn() -> Vec<f32>, expected: &[f32], dtype| {
        outcomes.push(Outcome::compare(kernel, case, &attempt(kernel, found), expected, dtype));
    };
    for (shape, nested, token_counts) in cases(depth) {
        let matrices = [quantized(shape, 1, nested), quantized([8, shape[1]], 1, nested)];
        let weights = || matrices.clone().map(|matrix| B::nf4_weight(matrix, device));
        let found = || to_floats(weights()[0].decode(dtype));
        compare(
            "nf4_decode",
            format!("{shape:?}, nested: {nested}"),
            &found,
            &matrices[0].dequantize(),
            dtype,
        );

        for &tokens in token_counts {
            let (host, x) = (Default::default(), [tokens, shape[1]]);
            let input = floats::<Cpu, 2>(values(x, 3), x, DType::F32, &host);
            let expected = product(input, matrices.each_ref().map(dense));
            let found = || product::<B>(floats(values(x, 3), x, dtype, device), weights());
            let kernel = if tokens <= 8 { "nf4_matvec" } else { "nf4_decode" };
            compare(kernel, format!("{tokens} rows times {shape:?}"), &found, &expected, dtype);
        }
    }
    // The same kernels read MXFP4.
    let (matrix, host) = (Mxfp4Matrix::random([18, 96], 1), Default::default());
    for (kernel, x) in [("nf4_matvec", [2, 96]), ("nf4_decode", [10, 96])] {
        let decoded = Weight::Dense(floats(matrix.dequantize(), matrix.dims, DType::F32, &host));
        let expected = product::<Cpu>(floats(values(x, 3), x, DType::F32, &host), [decoded.clone(), decoded]);
        let weights = || [(); 2].map(|()| B::mxfp4_weight(matrix.clone(), device));
        let found = || product::<B>(floats(values(x, 3), x, dtype, device), weights());
        compare(kernel, format!("{} rows times MXFP4", x[0]), &found, &expected, dtype);
    }
    outcomes
}

/// Runs `B`'s products with NF4 experts on `device`, for activations of `dtype`. A case that panics fails.
pub fn check_experts<B: Nf4Backend>(depth: Depth, device: &B::Device, dtype: DType) -> Vec<Outcome> {
    let mut cases = vec![([136, 320], ExpertWork::MANY), ([136, 192], ExpertWork::FEW)];
    if depth == Depth::Full {
        cases.extend([
            ([264, 64], ExpertWork::EDGES),
            ([8, 64], ExpertWork::FEW),
            ([8, 96], ExpertWork::FEW),
        ]);
    }
    let run = |(shape, work): ([usize; 2], ExpertWork)| {
        // The third has plain scales.
        let matrices: Vec<_> =
            (0..work.loads.len()).map(|expert| quantized(shape, expert, expert != 2)).collect();
        let packed = || matrices.iter().map(|matrix| B::nf4_weight(matrix.clone(), device)).collect();
        packed_experts(packed, matrices.iter().map(dense).collect(), work, device, dtype)
    };
    cases.into_iter().flat_map(run).collect()
}
