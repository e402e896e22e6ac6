//! LoRA over frozen dense or packed weights, and PEFT's adapter files.
//!
//! [`LoraLinear`] wraps burn's `Linear` or an [`Nf4Linear`](nf4_quant::Nf4Linear), in a module of your
//! own and on any backend:
//!
//! ```
//! use burn::backend::Autodiff;
//! use burn::nn::LinearConfig;
//! use burn::tensor::Tensor;
//! use lora::LoraConfig;
//! # type B = Autodiff<kernels::Cpu>;
//!
//! let device = Default::default();
//! let layer = LoraConfig::new(4).init::<B>(LinearConfig::new(64, 32).init(&device))?;
//!
//! let gradients = layer.forward(Tensor::<B, 3>::ones([2, 5, 64], &device)).sum().backward();
//! assert_eq!(layer.b.grad(&gradients).unwrap().dims(), [32, 4]);
//! # Ok::<(), lora::Error>(())
//! ```
//!
//! [`save_peft`], [`load_peft`] and [`merge_peft`] take a whole module, and name its layers by their fields.
//!
//! [`Adapter`] is a whole model's factors in one flat buffer, which it reads and writes as PEFT does.
//! To merge one, [`SavedAdapter`] reads it a layer at a time, as each matrix's [`Change`].

#![forbid(unsafe_code)]

mod adapter;
mod choice;
mod config;
mod error;
mod layer;
mod layout;
mod loftq;
mod merge;
mod peft;
mod shape;
mod start;
mod targets;

pub use adapter::Adapter;
pub use config::{LoraConfig, NewToken};
pub use error::Error;
pub use layer::{Base, LoraLinear, LoraLinearRecord};
pub use layout::{Extent, TokenRows};
pub use merge::Change;
pub use peft::{SavedAdapter, load_peft, merge_peft, save_peft};
pub use shape::{KeyStyle, LayerKind, LinearShape};
pub use targets::Targets;
