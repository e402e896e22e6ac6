use burn::tensor::backend::Backend;
use burn::tensor::{IndexingUpdateOp, Tensor};

use super::{columns, widen};
use crate::convolution::Links;
use crate::{ShortConv, indices};

/// `b`, `c` and `x`.
fn thirds<B: Backend>(input: &Tensor<B, 2>, conv: &ShortConv<B>) -> [Tensor<B, 2>; 3] {
    let [rows, width] = conv.dims();
    assert_eq!(input.dims(), [rows, 3 * width], "a convolution's input");
    [0, 1, 2].map(|third| widen(columns(input, third * width..(third + 1) * width)))
}

/// For each row, the sum of its linked rows of `values`, each times its tap.
fn gather<B: Backend>(values: Tensor<B, 2>, conv: &ShortConv<B>, links: &Links) -> Tensor<B, 2> {
    let all = (0..conv.dims()[0]).flat_map(|row| links.of(row).map(move |[other, tap]| [row, other, tap]));
    let all: Vec<_> = all.collect();
    let list = |part: usize| all.iter().map(|link| link[part] as u32).collect::<Vec<_>>();
    let [rows, others, taps] = [0, 1, 2].map(|part| indices(&list(part), &values.device()));
    let terms = values.clone().select(0, others) * conv.taps.clone().select(0, taps);
    values.zeros_like().select_assign(0, rows, terms, IndexingUpdateOp::Add)
}

/// See [`Kernels::short_conv`](crate::Kernels::short_conv).
pub fn short_conv<B: Backend>(input: Tensor<B, 2>, conv: &ShortConv<B>) -> Tensor<B, 2> {
    let [b, c, x] = thirds(&input, conv);
    (c * gather(b * x, conv, &conv.sources)).cast(input.dtype())
}

/// See [`Kernels::short_conv_backward`](crate::Kernels::short_conv_backward).
pub fn short_conv_backward<B: Backend>(
    input: Tensor<B, 2>,
    conv: &ShortConv<B>,
    d_output: Tensor<B, 2>,
) -> Tensor<B, 2> {
    let ([b, c, x], d_output) = (thirds(&input, conv), widen(d_output));
    let d_c = d_output.clone() * gather(b.clone() * x.clone(), conv, &conv.sources);
    let d_product = gather(d_output * c, conv, &conv.readers);
    Tensor::cat(vec![d_product.clone() * x, d_c, d_product * b], 1).cast(input.dtype())
}
