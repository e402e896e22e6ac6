//! The decoder's parts. Each has a `forward`, which also runs under `Autodiff`, and leaves a tape
//! for its hand-written `backward`.

mod attention;
mod decoder;
mod linear;
mod mlp;

use kernels::ops::Ops;
use kernels::{Rotary, Spans};
use lora::Adapter;

pub(crate) use decoder::{DecoderLayer, LayerTape, Stream};
pub(crate) use linear::Linear;

use crate::TrainingPass;

/// What every layer of one pass shares.
pub(crate) struct Pass<'a, A: Ops> {
    pub adapter: Option<&'a Adapter<A>>,
    /// Dropout is off without this.
    pub training: Option<TrainingPass>,
    pub spans: Spans,
    pub rotary: Rotary<A::Plain>,
}
