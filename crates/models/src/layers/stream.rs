use std::ops::Range;

use burn::tensor::{Int, Tensor};
use kernels::Norm;
use kernels::ops::{self, Ops};

/// The residual stream, `base + addend`. The sum waits for the next norm, which makes it on the way.
#[derive(Clone)]
pub(crate) struct Stream<A: Ops> {
    base: Tensor<A, 2>,
    addend: Option<Tensor<A, 2>>,
}

impl<A: Ops> Stream<A> {
    pub fn new(base: Tensor<A, 2>) -> Self {
        Self { base, addend: None }
    }

    pub(super) fn plus(base: Tensor<A, 2>, addend: Tensor<A, 2>) -> Self {
        Self { base, addend: Some(addend) }
    }

    /// With `noise` added, whose gradient nothing needs.
    pub fn with_noise(self, noise: Tensor<A, 2>) -> Self {
        Self { base: self.base + noise, ..self }
    }

    pub fn sum(self) -> Tensor<A, 2> {
        self.addend.into_iter().fold(self.base, Tensor::add)
    }

    /// The sum, and its norm.
    pub fn normalise(self, norm: &Norm<A::Plain>) -> [Tensor<A, 2>; 2] {
        ops::rms_norm(self.base, self.addend, norm)
    }

    fn map(self, change: impl Fn(Tensor<A, 2>) -> Tensor<A, 2>) -> Self {
        Self { base: change(self.base), addend: self.addend.map(change) }
    }

    /// Only these rows, which may repeat.
    pub fn select(self, rows: &Tensor<A, 1, Int>) -> Self {
        self.map(|all| all.select(0, rows.clone()))
    }

    /// Pieces of at most `most` rows, each with its place.
    pub(super) fn chunks(self, most: usize) -> impl Iterator<Item = (Range<usize>, Self)> {
        let count = self.base.dims()[0];
        let step = count.div_ceil(count.div_ceil(most));
        (0..count).step_by(step).map(move |first| {
            let rows = first..count.min(first + step);
            (rows.clone(), self.clone().map(|all| rows_of(all, &rows)))
        })
    }

    /// One below another.
    pub(super) fn join(chunks: Vec<Self>) -> Self {
        let (bases, addends): (Vec<_>, Vec<_>) = chunks.into_iter().map(|own| (own.base, own.addend)).unzip();
        Self { base: stacked(bases), addend: addends.into_iter().collect::<Option<_>>().map(stacked) }
    }
}

/// It costs nothing for a scale of 1.
pub(crate) fn scaled<A: Ops>(x: Tensor<A, 2>, scale: f32) -> Tensor<A, 2> {
    if scale == 1.0 { x } else { x * scale }
}

/// These two copy nothing when there is only one chunk.
pub(super) fn rows_of<A: Ops>(all: Tensor<A, 2>, rows: &Range<usize>) -> Tensor<A, 2> {
    if rows.len() == all.dims()[0] { all } else { all.narrow(0, rows.start, rows.len()) }
}

pub(super) fn stacked<A: Ops>(mut chunks: Vec<Tensor<A, 2>>) -> Tensor<A, 2> {
    if chunks.len() == 1 { chunks.remove(0) } else { Tensor::cat(chunks, 0) }
}
