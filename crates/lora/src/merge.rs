//! What an adapter does to one matrix, and folding that into it.

/// What an adapter does to one matrix of `[outputs, inputs]`.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub enum Change {
    /// `b·a` is added.
    #[non_exhaustive]
    LowRank {
        /// The inner width.
        rank: usize,
        /// `[rank, inputs]`.
        a: Vec<f32>,
        /// `[outputs, rank]`, already multiplied by the layer's scale.
        b: Vec<f32>,
        /// DoRA's length for each row of the sum.
        magnitudes: Option<Vec<f32>>,
    },
    /// Some rows are replaced.
    #[non_exhaustive]
    Rows {
        /// The rows' numbers.
        tokens: Vec<u32>,
        /// `[tokens, inputs]`.
        values: Vec<f32>,
    },
    /// All of it is replaced.
    #[non_exhaustive]
    Whole {
        /// `[outputs, inputs]`.
        values: Vec<f32>,
    },
}

impl Change {
    /// Turns row `index` of the frozen matrix into that row of the merged one.
    // Inlined, so that it takes the instruction set of its caller.
    #[inline(always)]
    pub fn merge_row(&self, index: usize, row: &mut [f32]) {
        let inputs = row.len();
        match self {
            Self::LowRank { rank, a, b, magnitudes } => {
                assert_eq!(a.len(), rank * inputs, "the row's length");
                for (weight, direction) in b[index * rank..][..*rank].iter().zip(a.chunks_exact(inputs)) {
                    for (value, along) in row.iter_mut().zip(direction) {
                        *value += weight * along;
                    }
                }
                if let Some(magnitudes) = magnitudes {
                    let length = row.iter().map(|value| f64::from(*value).powi(2)).sum::<f64>().sqrt() as f32;
                    let gain = if length > 0.0 { magnitudes[index] / length } else { 0.0 };
                    row.iter_mut().for_each(|value| *value *= gain);
                }
            }
            Self::Whole { values } => row.copy_from_slice(&values[index * inputs..][..inputs]),
            Self::Rows { tokens, values } => {
                if let Some(place) = tokens.iter().position(|token| *token as usize == index) {
                    row.copy_from_slice(&values[place * inputs..][..inputs]);
                }
            }
        }
    }
}
