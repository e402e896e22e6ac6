//! Dealing work out to processes, so that their loads are even.

use std::cmp::Reverse;

/// The owner of each of `costs`, in runs whose largest total is the least possible.
pub(crate) fn in_order(costs: &[usize], size: usize) -> Vec<usize> {
    let owners = |limit: usize| {
        let (mut owner, mut load) = (0, 0);
        Vec::from_iter(costs.iter().map(|cost| {
            (owner, load) = if load + cost > limit { (owner + 1, *cost) } else { (owner, load + cost) };
            owner
        }))
    };
    let (mut low, mut high) = (costs.iter().copied().max().unwrap_or(0), costs.iter().sum::<usize>());
    while low < high {
        let middle = low.midpoint(high);
        if owners(middle).last() < Some(&size) { high = middle } else { low = middle + 1 }
    }
    owners(low)
}

/// Each, from the largest down, goes to the process that has least.
pub(crate) fn in_any_order(costs: &[usize], size: usize) -> Vec<usize> {
    let (mut owners, mut loads, mut units) =
        (vec![0; costs.len()], vec![0; size], Vec::from_iter(0..costs.len()));
    units.sort_by_key(|unit| Reverse(costs[*unit]));
    for unit in units {
        owners[unit] = (0..size).min_by_key(|rank| loads[*rank]).unwrap_or(0);
        loads[owners[unit]] += costs[unit];
    }
    owners
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_long_example_counts_for_many_short_ones() {
        assert_eq!(in_order(&[90, 10, 10, 10, 30, 30], 2), [0, 1, 1, 1, 1, 1]);
        assert_eq!(in_any_order(&[10, 50, 10, 40, 20, 10], 2), [0, 0, 0, 1, 1, 1]);
    }
}
