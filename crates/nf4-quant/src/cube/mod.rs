//! NF4 weights on a GPU.

// Kernels are launched without bounds checks, each behind a function that checks its operands.
#![allow(unsafe_code)]

mod decode;
mod encode;
mod matvec;
mod products;
mod weight;

use std::sync::Arc;

use burn::tensor::{Int, Tensor, TensorData};
use burn_cubecl::CubeRuntime;
use kernels::Weight;
use kernels::cube::Gpu;
use kernels::cube::switches::enabled;

use crate::reference::ReferenceWeight;
use crate::{Error, Mxfp4Matrix, Nf4Backend, Nf4Layout, Nf4Matrix};
use weight::DeviceWeight;

/// The kernels that [`kernels::cube::switches`] can turn off.
pub const GPU_KERNELS: [&str; 3] = ["nf4_encode", "nf4_decode", "nf4_matvec"];

/// Changes whenever the kernels do, for a cache of their compiled forms.
pub const GPU_SOURCES: [&str; 4] = [
    include_str!("decode.rs"),
    include_str!("encode.rs"),
    include_str!("matvec.rs"),
    include_str!("weight.rs"),
];

impl<R: CubeRuntime> Nf4Backend for Gpu<R> {
    fn nf4_quantize(data: &TensorData, device: &Self::Device) -> Result<Nf4Matrix, Error> {
        let encoded = enabled("nf4_encode").then(|| encode::encode::<R>(data, device));
        encoded.flatten().unwrap_or_else(|| Nf4Matrix::quantize(data))
    }

    fn mxfp4_weight(matrix: Mxfp4Matrix, device: &Self::Device) -> Weight<Self> {
        match enabled("nf4_decode") {
            true => Weight::Packed(Arc::new(DeviceWeight::<R>::of_mxfp4(&matrix, device))),
            false => Weight::Packed(Arc::new(ReferenceWeight::of_mxfp4(&matrix, device))),
        }
    }

    fn nf4_weight(matrix: Nf4Matrix, device: &Self::Device) -> Weight<Self> {
        match DeviceWeight::<R>::new(&matrix, device).filter(|_| enabled("nf4_decode")) {
            Some(weight) => Weight::Packed(Arc::new(weight)),
            None => Weight::Packed(Arc::new(ReferenceWeight::new(&matrix, device))),
        }
    }

    fn nf4_weights_in(words: Tensor<Self, 1, Int>, layouts: &[Nf4Layout]) -> Vec<Weight<Self>> {
        let whole = words.clone().into_primitive();
        let view = |layout| Some(Weight::Packed(Arc::new(DeviceWeight::<R>::within(&whole, layout)?)));
        let views = enabled("nf4_decode").then(|| layouts.iter().map(view).collect::<Option<_>>());
        views.flatten().unwrap_or_else(|| crate::backend::copies_from(words, layouts))
    }
}
