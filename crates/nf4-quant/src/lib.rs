//! NF4 with double quantisation, in bitsandbytes' layout, and products with the packed weights.
//!
//! [`Nf4Linear`] takes the place of burn's `Linear`, on any backend:
//!
//! ```
//! use burn::nn::{Initializer, LinearConfig};
//! use burn::tensor::Tensor;
//! use nf4_quant::Nf4Linear;
//! # type B = kernels::Cpu;
//!
//! let device = Default::default();
//! let config = LinearConfig::new(256, 256).with_initializer(Initializer::Constant { value: 0.5 });
//! let layer = Nf4Linear::<B>::quantize(&config.init(&device))?;
//! assert!(layer.weight.matrix().bits_per_weight() < 4.13);
//! assert_eq!(layer.forward(Tensor::<B, 3>::ones([2, 5, 256], &device)).max().into_scalar(), 128.5);
//! # Ok::<(), nf4_quant::Error>(())
//! ```
//!
//! Under `Autodiff` the input gets its gradient. The weight never gets one.
//!
//! [`Nf4Matrix`] is the packed form itself, and [`Nf4Backend`] makes it an operand of [`kernels::ops`].

#![deny(unsafe_code)]

mod backend;
mod bitsandbytes;
mod check;
#[cfg(feature = "cube")]
mod cube;
mod decode;
mod encode;
mod int8;
mod layout;
mod linear;
mod matrix;
mod mxfp4;
mod reference;
mod weight;

pub use backend::Nf4Backend;
pub use check::{check, check_encoder, check_experts};
#[cfg(feature = "cube")]
pub use cube::{GPU_KERNELS, GPU_SOURCES};
pub use int8::Int8Matrix;
pub use layout::Nf4Layout;
pub use linear::{Nf4Linear, Nf4LinearRecord};
pub use matrix::Nf4Matrix;
pub use mxfp4::Mxfp4Matrix;
pub use weight::Nf4Weight;

/// Why a matrix could not be quantised or read.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Error {
    #[error("only a matrix of floats can be quantised, not {dtype} of shape {shape:?}")]
    NotAFloatMatrix { dtype: &'static str, shape: Vec<usize> },

    #[error("it holds a NaN or an infinity near element {index}")]
    NotFinite { index: usize },

    #[error("its `{part}` is missing")]
    MissingPart { part: &'static str },

    #[error("its `{part}` is malformed: {cause}")]
    MalformedPart { part: &'static str, cause: String },

    #[error("it is quantised with {setting}; only NF4 in blocks of 64 is supported")]
    Unsupported { setting: String },
}
