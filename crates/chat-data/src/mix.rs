//! How many rows each dataset gives to a mixture.

use crate::Source;

/// The rows to take of each of `sources`, which have `sizes`; more than it has means that its rows repeat.
///
/// `limit` is shared in proportion, so that a short run sees the same mixture; or else spent `in_order`.
pub(crate) fn quotas(
    sources: &[Source],
    sizes: &[usize],
    limit: Option<usize>,
    in_order: bool,
) -> Vec<usize> {
    let sized = || sources.iter().zip(sizes).map(|(source, size)| (source, *size as f64));
    let whole =
        sized().filter_map(|(source, size)| Some(size / source.fraction?)).fold(f64::INFINITY, f64::min);
    let wanted = sized().map(|(source, size)| {
        let rows = source.fraction.map_or(size * source.weight.unwrap_or(1.0), |fraction| fraction * whole);
        (rows.round_ties_even() as usize).max(usize::from(size > 0.0))
    });
    let wanted: Vec<usize> = wanted.collect();
    let total: usize = wanted.iter().sum();
    let Some(limit) = limit.filter(|limit| *limit < total) else { return wanted };

    let (mut before, mut given) = (0, 0);
    let share = |rows: &usize| {
        before += rows;
        let due = if in_order {
            before.min(limit)
        } else {
            (before as u128 * limit as u128).div_ceil(total as u128) as usize
        };
        due - std::mem::replace(&mut given, due)
    };
    wanted.iter().map(share).collect()
}
