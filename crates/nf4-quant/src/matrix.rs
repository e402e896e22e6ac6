//! The packed form.

use burn::tensor::DType;

/// Weights that share a scale. Blocks run through the whole matrix, across the ends of rows.
pub(crate) const BLOCK: usize = 64;
/// Scales that share a scale of their own, under double quantisation.
pub(crate) const NESTED_BLOCK: usize = 256;

/// Quantiles of the normal distribution, scaled to ±1, with an exact zero (Dettmers et al., 2023).
pub(crate) const LEVELS: [f32; 16] = [
    -1.0,
    -0.696_192_8,
    -0.525_073_05,
    -0.394_917_5,
    -0.284_441_38,
    -0.184_773_43,
    -0.091_050_036,
    0.0,
    0.079_580_3,
    0.160_930_2,
    0.246_112_3,
    0.337_915_24,
    0.440_709_83,
    0.562_617,
    0.722_956_84,
    1.0,
];

/// A matrix in NF4, in host memory. Each weight is one of 16 levels times its block's scale.
#[derive(Clone, PartialEq)]
pub struct Nf4Matrix {
    pub(crate) dims: [usize; 2],
    /// Two weights a byte, high nibble first.
    pub(crate) codes: Vec<u8>,
    pub(crate) scales: Scales,
    /// The type that it was quantised from, which bitsandbytes decodes it to.
    pub(crate) original: DType,
}

#[derive(Clone, PartialEq)]
pub(crate) enum Scales {
    /// Each block's largest magnitude.
    Plain(Vec<f32>),
    /// The same, quantised in turn: `levels[code]·scale + offset`.
    Nested { codes: Vec<u8>, levels: Box<[f32; 256]>, scales: Vec<f32>, offset: f32 },
}

impl Scales {
    #[inline(always)]
    pub fn of_block(&self, block: usize) -> f32 {
        match self {
            Self::Plain(scales) => scales[block],
            Self::Nested { codes, levels, scales, offset } => {
                levels[usize::from(codes[block])] * scales[block / NESTED_BLOCK] + offset
            }
        }
    }
}

impl Nf4Matrix {
    /// The values that a weight can have, as shares of its block's largest magnitude.
    pub const LEVELS: [f32; 16] = LEVELS;
    /// The weights in a block.
    pub const BLOCK: usize = BLOCK;

    /// `[rows, columns]`.
    pub fn dims(&self) -> [usize; 2] {
        self.dims
    }

    /// The bytes that its codes and scales take.
    pub fn bytes(&self) -> usize {
        self.codes.len()
            + match &self.scales {
                Scales::Plain(scales) => 4 * scales.len(),
                Scales::Nested { codes, scales, .. } => codes.len() + 4 * scales.len(),
            }
    }

    /// About 4.127 with double quantisation, and 4.5 without.
    pub fn bits_per_weight(&self) -> f64 {
        8.0 * self.bytes() as f64 / self.count() as f64
    }

    /// Sets the type that bitsandbytes decodes it to, which starts as the one that it was quantised from.
    pub fn decoding_to(self, dtype: DType) -> Self {
        Self { original: dtype, ..self }
    }

    /// This matrix above `below`, with every weight as it was: their scales become plain f32.
    /// They must be equally wide, and this one must end with a whole block.
    pub fn stack(mut self, below: Self) -> Option<Self> {
        if self.dims[1] != below.dims[1] || !self.count().is_multiple_of(BLOCK) {
            return None;
        }
        let scales = [&self, &below].into_iter().flat_map(|matrix| {
            (0..matrix.count().div_ceil(BLOCK)).map(|block| matrix.scales.of_block(block))
        });
        self.scales = Scales::Plain(scales.collect());
        self.dims[0] += below.dims[0];
        self.codes.extend(below.codes);
        Some(self)
    }

    pub(crate) fn count(&self) -> usize {
        self.dims[0] * self.dims[1]
    }
}

impl std::fmt::Debug for Nf4Matrix {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.debug_struct("Nf4Matrix").field("dims", &self.dims).finish_non_exhaustive()
    }
}
