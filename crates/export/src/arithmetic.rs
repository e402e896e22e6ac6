//! Sums and quotients for the inner loops.

/// The sum of `term` over the places of equally long rows, in an order that vectorises.
#[inline(always)]
pub(crate) fn sum<const ROWS: usize>(rows: [&[f32]; ROWS], term: impl Fn([f32; ROWS]) -> f32) -> f32 {
    const LANES: usize = 8;
    let (mut lanes, length) = ([0.0; LANES], rows[0].len());
    let whole = rows.map(|row| &row.as_chunks::<LANES>().0[..length / LANES]);
    for chunk in 0..length / LANES {
        let values = whole.map(|row| row[chunk]);
        for (lane, total) in lanes.iter_mut().enumerate() {
            *total += term(values.map(|row| row[lane]));
        }
    }
    let rest = (length / LANES * LANES..length).map(|at| term(rows.map(|row| row[at])));
    rest.chain(lanes).sum()
}

/// A quotient that is zero where it would not be finite, as in a block of zeros.
#[inline(always)]
pub(crate) fn ratio(above: f32, below: f32) -> f32 {
    Some(above / below).filter(|quotient| quotient.is_finite()).unwrap_or(0.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sum_takes_every_place_whatever_the_length() {
        for length in 0..20 {
            let values: Vec<f32> = (0..length).map(|at| at as f32).collect();
            assert_eq!(sum([&values, &values], |[a, b]| a + b), (length * (length - 1)) as f32);
        }
    }
}
