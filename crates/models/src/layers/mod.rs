//! The decoder's parts. Each has a `forward`, which also runs under `Autodiff`, and leaves a tape
//! for its hand-written `backward`.

mod activation;
mod attention;
mod decoder;
mod delta;
mod dora;
mod experts;
mod gate;
mod linear;
mod mixture;
mod mlp;
mod pass;
mod residual;
mod stream;
mod whole;

pub(crate) use decoder::{DecoderLayer, FeedForwardTape, LayerCache, MixerTape};
use linear::{Linear, LinearTape};
pub(crate) use pass::{Derived, Pass};
pub(crate) use stream::{Stream, scaled};
pub(crate) use whole::{PassNorm, trained_matrix, with_gradient};
