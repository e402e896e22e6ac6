//! Dropout masks computed from a counter, so that recomputation and resumption repeat them.

/// A mask over a matrix. Each element's fate depends only on the key, its row and its column.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Dropout {
    pub(crate) key: [u32; 2],
    pub(crate) first_row: u32,
    /// An element is dropped when its hash is below this.
    pub(crate) threshold: u32,
    /// What the elements that stay are multiplied by.
    pub(crate) gain: f32,
}

impl Dropout {
    /// A mask that drops elements with `probability`, which must be in `0..1`. `counter` tells it
    /// from every other mask: a seed, a step and a layer, for example.
    pub fn new(probability: f32, counter: &[u64]) -> Self {
        assert!((0.0..1.0).contains(&probability), "dropout probability {probability} is outside 0..1");
        let key = counter.iter().fold(0, |key, word| mix64(key ^ word));
        Self {
            key: [key as u32, (key >> 32) as u32],
            first_row: 0,
            threshold: (f64::from(probability) * 2f64.powi(32)) as u32,
            gain: 1.0 / (1.0 - probability),
        }
    }

    /// The same mask from `row` on, so that a batch gets the same masks however it is split.
    pub fn from_row(self, row: usize) -> Self {
        Self { first_row: self.first_row.wrapping_add(row as u32), ..self }
    }

    /// Masks and rescales `values`, which lie in `row` from `first_column` on.
    #[inline(always)]
    pub(crate) fn apply(&self, row: usize, first_column: usize, values: &mut [f32]) {
        let row = self.first_row.wrapping_add(row as u32);
        let row_key = mix32(row ^ self.key[0]) ^ self.key[1];
        for (index, value) in values.iter_mut().enumerate() {
            let column = (first_column as u32).wrapping_add(index as u32);
            let hash = mix32(row_key.wrapping_add(column.wrapping_mul(COLUMN_STEP)));
            *value *= if hash < self.threshold { 0.0 } else { self.gain };
        }
    }
}

/// Odd and large, so that two rows' counters do not run alongside each other.
pub(crate) const COLUMN_STEP: u32 = 0x9e37_79b9;

/// A 32-bit avalanche hash. It needs no 64-bit arithmetic, which GPUs and AVX2 lack.
#[inline(always)]
fn mix32(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(0x7feb_352d);
    let x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
    x ^ (x >> 16)
}

/// One step of SplitMix64.
pub(crate) fn mix64(x: u64) -> u64 {
    let x = x.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ (x >> 31)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn mask(dropout: Dropout, rows: usize) -> Vec<f32> {
        let mut values = vec![1.0; rows * 500];
        values.chunks_mut(500).enumerate().for_each(|(row, values)| dropout.apply(row, 0, values));
        values
    }

    #[test]
    fn drops_its_share_and_keeps_the_mean() {
        let values = mask(Dropout::new(0.1, &[7]), 400);
        let dropped = values.iter().filter(|value| **value == 0.0).count() as f64 / 200_000.0;
        let mean = values.iter().map(|value| f64::from(*value)).sum::<f64>() / 200_000.0;
        // Four standard deviations of the binomial.
        assert!((dropped - 0.1).abs() < 0.0027, "{dropped}");
        assert!((mean - 1.0).abs() < 0.003, "{mean}");
    }

    #[test]
    fn neighbouring_counters_and_rows_are_independent() {
        let first = Dropout::new(0.5, &[1, 2]);
        for other in [Dropout::new(0.5, &[1, 3]), Dropout::new(0.5, &[2, 1]), first.from_row(1)] {
            let same = mask(first, 400).iter().zip(mask(other, 400)).filter(|(a, b)| *a == b).count();
            assert!((same as f64 / 200_000.0 - 0.5).abs() < 0.0045, "{same}");
        }
    }

    #[test]
    fn a_later_start_continues_the_mask() {
        let dropout = Dropout::new(0.3, &[5]);
        assert_eq!(mask(dropout, 10)[3 * 500..], mask(dropout.from_row(3), 7));
    }
}
