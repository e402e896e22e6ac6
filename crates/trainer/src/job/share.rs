//! Which of a step's examples each process takes. They are shared out by tokens, so that none waits long.

use crate::methods::balance::{in_any_order, in_order};

/// One process's part of a step.
#[derive(Debug, PartialEq)]
pub(crate) struct Share {
    batches: Vec<Vec<usize>>,
    /// The tokens of the examples that come before these, if the parts keep the step's order.
    pub tokens_before: usize,
}

/// What a method and an adapter allow.
#[derive(Debug, Clone, Copy)]
pub(super) struct Rules {
    /// Whether a batch may be cut up.
    pub splits_batches: bool,
    /// Whether each part must be one run of the step's examples, as where dropout goes by a token's place in it.
    pub keeps_order: bool,
}

impl Share {
    pub fn batches(&self) -> Vec<&[usize]> {
        self.batches.iter().map(Vec::as_slice).collect()
    }

    pub(super) fn of(
        batches: &[&[usize]],
        tokens: impl Fn(usize) -> usize,
        rules: Rules,
        [rank, size]: [usize; 2],
    ) -> Self {
        if size == 1 {
            return Self { batches: batches.iter().map(|batch| batch.to_vec()).collect(), tokens_before: 0 };
        }
        let units: Vec<&[usize]> = match rules.splits_batches {
            true => batches.iter().flat_map(|batch| batch.chunks(1)).collect(),
            false => batches.to_vec(),
        };
        let costs: Vec<usize> =
            units.iter().map(|unit| unit.iter().map(|index| tokens(*index)).sum()).collect();
        let owners = if rules.keeps_order { in_order(&costs, size) } else { in_any_order(&costs, size) };
        let with_owner = |wanted: fn(&usize, &usize) -> bool| {
            let owners = &owners;
            (0..owners.len()).filter(move |unit| wanted(&owners[*unit], &rank))
        };
        let mut own: Vec<Vec<usize>> = with_owner(usize::eq).map(|unit| units[unit].to_vec()).collect();
        if rules.splits_batches {
            let each = own.len().div_ceil(batches.len().div_ceil(size).max(1));
            own = own.chunks(each.max(1)).map(<[_]>::concat).collect();
        }
        Self { batches: own, tokens_before: with_owner(usize::lt).map(|unit| costs[unit]).sum() }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(18), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn every_example_is_taken_once_and_the_loads_are_even(
            lengths in prop::collection::vec(1..500usize, 1..40),
            (batch, size) in (1..9usize, 2..6usize),
            (splits_batches, keeps_order) in any::<(bool, bool)>(),
        ) {
            let examples = Vec::from_iter(0..lengths.len());
            let (batches, rules) = (Vec::from_iter(examples.chunks(batch)), Rules { splits_batches, keeps_order });
            let shares = Vec::from_iter((0..size).map(|rank| Share::of(&batches, |it| lengths[it], rules, [rank, size])));
            let tokens = |examples: &[usize]| examples.iter().map(|index| lengths[*index]).sum::<usize>();

            let mut taken = Vec::new();
            for share in &shares {
                prop_assert!(!keeps_order || share.tokens_before == tokens(&taken));
                prop_assert!(splits_batches || share.batches.iter().all(|own| batches.contains(&&own[..])));
                taken.extend(share.batches.concat());
            }
            if !keeps_order {
                taken.sort_unstable();
            }
            prop_assert_eq!(&taken, &examples);

            let unit = examples.chunks(if splits_batches { 1 } else { batch }).map(tokens).max().unwrap();
            let most = shares.iter().map(|share| tokens(&share.batches.concat())).max().unwrap();
            prop_assert!(most <= tokens(&examples) / size + unit);
        }
    }
}
