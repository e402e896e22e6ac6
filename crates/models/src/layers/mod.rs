//! The decoder's parts. Each has a `forward`, which also runs under `Autodiff`, and leaves a tape
//! for its hand-written `backward`.

mod attention;
mod convolution;
mod decoder;
mod delta;
mod dora;
mod experts;
mod gate;
mod heads;
mod layer_inputs;
mod linear;
mod links;
mod mixture;
mod mlp;
mod parallel;
mod pass;
mod residual;
mod stream;
mod whole;

pub(crate) use decoder::{DecoderLayer, FeedForwardTape, LayerCache, MixerTape};
pub(crate) use layer_inputs::{LayerEmbeddings, LayerEmbeddingsTape};
use linear::{Linear, LinearTape};
pub(crate) use links::Links;
pub(crate) use pass::{Derived, Pass};
pub(crate) use stream::{Stream, scaled};
pub(crate) use whole::{PassNorm, trained_matrix, with_gradient};
