//! The operands of a gated short convolution, as LFM2 has it.

use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

/// A causal convolution of each channel, between two gates. A row of the input holds `b`, `c` and `x`, and the
/// output is `c·convolve(b·x)`.
#[derive(Debug, Clone)]
pub struct ShortConv<B: Backend> {
    /// `[taps, channels]`, f32, the oldest token's tap first.
    pub(crate) taps: Tensor<B, 2>,
    /// The rows that each row reads.
    pub(crate) sources: Links,
    /// The rows that read each row.
    pub(crate) readers: Links,
}

/// For each row, some other rows, each with the tap between the two.
#[derive(Debug, Clone)]
pub(crate) struct Links(std::sync::Arc<[u32]>);

impl Links {
    /// The list has each row's start and then the last one's end, and after those the pairs.
    fn new(rows: usize, mut links: Vec<[usize; 3]>) -> Self {
        links.sort_unstable();
        let starts = (0..=rows).map(|row| rows + 1 + 2 * links.partition_point(|link| link[0] < row));
        let pairs = links.iter().flat_map(|[_, other, tap]| [*other, *tap]);
        Self(starts.chain(pairs).map(|word| word as u32).collect())
    }

    pub fn of(&self, row: usize) -> impl Iterator<Item = [usize; 2]> {
        let pairs = &self.0[self.0[row] as usize..self.0[row + 1] as usize];
        pairs.as_chunks::<2>().0.iter().map(|pair| pair.map(|word| word as usize))
    }

    #[cfg(feature = "cube")]
    pub fn words(&self) -> &[u32] {
        &self.0
    }
}

impl<B: Backend> ShortConv<B> {
    /// `taps` is f32 `[taps, channels]`, the oldest first. `previous` has the row that each row follows, if any.
    pub fn new(taps: Tensor<B, 2>, previous: &[Option<usize>]) -> Self {
        let count = taps.dims()[0];
        let reads = |row| {
            let earlier = std::iter::successors(Some(row), |own| previous[*own]);
            earlier.zip((0..count).rev()).map(move |(source, tap)| [row, source, tap])
        };
        let links: Vec<_> = (0..previous.len()).flat_map(reads).collect();
        let turned = links.iter().map(|&[row, source, tap]| [source, row, tap]).collect();
        Self { taps, sources: Links::new(previous.len(), links), readers: Links::new(previous.len(), turned) }
    }

    /// The shape of the output. The input is three times as wide.
    pub(crate) fn dims(&self) -> [usize; 2] {
        [self.sources.0[0] as usize - 1, self.taps.dims()[1]]
    }
}
