//! Matrices as cuBLASLt's operands.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use cuda_runtime::{Element, Multiplier, Operands, Product, Storage, Stream};

use crate::cube::matrix::Matrix;
use crate::cube::switches::{CUBLASLT, enabled};

fn storage<R: CubeRuntime>(matrix: &Matrix<R>) -> Option<Storage> {
    let element = match matrix.dtype() {
        DType::F32 => Element::F32,
        DType::F16 => Element::F16,
        DType::BF16 => Element::Bf16,
        _ => return None,
    };
    let alignment = 1 << (matrix.0.handle.offset_start.unwrap_or(0) | 256).trailing_zeros();
    Some(Storage { element, stride: matrix.stride(), alignment })
}

/// The stream under `matrix`, unless cuBLASLt is turned off.
pub(in crate::cube) fn stream<R: CubeRuntime>(matrix: &Matrix<R>) -> Option<Stream> {
    Stream::of(matrix.client()).filter(|_| enabled(CUBLASLT))
}

/// cuBLASLt's way to `x·weight`, or `x·weightᵀ`, plus `bias` and plus what `output` holds if it `accumulates`. Only
/// the first `rows` rows of `x` need hold values. Finding the way may overwrite `output`.
pub(in crate::cube) fn multiplier<R: CubeRuntime>(
    stream: &Stream,
    [x, weight, output]: [&Matrix<R>; 3],
    bias: Option<&Matrix<R>>,
    rows: usize,
    [transposes_weight, accumulates]: [bool; 2],
) -> Option<Multiplier> {
    let (depth, columns) = (x.columns(), output.columns());
    weight.clone().expect(if transposes_weight { [columns, depth] } else { [depth, columns] }, x.dtype());
    bias.iter().for_each(|bias| drop((*bias).clone().expect([1, columns], output.dtype())));
    assert_eq!(x.rows(), output.rows(), "a product's rows");
    let product = Product {
        rows: x.rows(),
        depth,
        columns,
        x: storage(x)?,
        weight: storage(weight)?,
        output: storage(output)?,
        transposes_weight,
        has_bias: bias.is_some(),
        accumulates,
    };
    let binding = |matrix: &Matrix<R>| matrix.0.handle.clone().binding();
    let operands =
        Operands { x: binding(x), weight: binding(weight), output: binding(output), bias: bias.map(binding) };
    // SAFETY: the description is the matrices' own, whose shapes were just checked.
    unsafe { stream.multiplier(product, rows, operands) }
}
