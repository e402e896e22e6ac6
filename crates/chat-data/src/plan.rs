//! The batches of one epoch.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use xxhash_rust::xxh3::xxh3_64;

/// The order in which an epoch visits the examples.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Order {
    /// As in the files.
    Sequential,
    /// An order that depends on nothing but these two numbers, in every version and on every machine.
    Shuffled {
        /// The run's seed.
        seed: u64,
        /// The epoch, from 0.
        epoch: u64,
    },
}

impl Order {
    /// The numbers below `count`, in this order. Each `purpose` gets an unrelated one.
    pub(crate) fn permutation(self, count: usize, purpose: Purpose) -> Vec<usize> {
        let mut items: Vec<usize> = (0..count).collect();
        if let Self::Shuffled { seed, epoch } = self {
            // Sorting by a specified hash, because a generator's stream may change with its crate's version.
            let words = |item: usize| [seed, epoch, purpose as u64, item as u64].map(u64::to_le_bytes);
            items.sort_by_cached_key(|&item| xxh3_64(words(item).as_flattened()));
        }
        items
    }
}

#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Examples,
    Packs,
    HeldOut,
}

/// Which examples each batch of an epoch holds. Every epoch has the same number of batches.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct BatchPlan {
    examples: Vec<usize>,
    /// Where in `examples` each batch starts, and where the last ends.
    bounds: Vec<usize>,
}

impl BatchPlan {
    /// Batches of `batch_size` examples.
    pub(crate) fn unpacked(count: usize, order: Order, batch_size: usize, drop_last: bool) -> Self {
        Self::batched(order.permutation(count, Purpose::Examples), 1..count + 1, batch_size, drop_last)
    }

    /// Batches of `batch_size` packs.
    pub(crate) fn packed(packs: &[Vec<usize>], order: Order, batch_size: usize, drop_last: bool) -> Self {
        let (mut examples, mut ends) = (Vec::new(), Vec::new());
        for pack in order.permutation(packs.len(), Purpose::Packs) {
            examples.extend(&packs[pack]);
            ends.push(examples.len());
        }
        Self::batched(examples, ends.into_iter(), batch_size, drop_last)
    }

    fn batched(
        examples: Vec<usize>,
        ends: impl Iterator<Item = usize>,
        batch_size: usize,
        drop_last: bool,
    ) -> Self {
        let mut bounds: Vec<usize> = [0].into_iter().chain(ends).step_by(batch_size.max(1)).collect();
        if !drop_last && bounds.last() != Some(&examples.len()) {
            bounds.push(examples.len());
        }
        Self { examples, bounds }
    }

    /// The number of batches.
    pub fn len(&self) -> usize {
        self.bounds.len() - 1
    }

    /// Whether there is no batch, which happens when the only one is dropped for not being full.
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The examples of one batch, as indices for [`Dataset::example`](crate::Dataset::example).
    pub fn get(&self, batch: usize) -> Option<&[usize]> {
        (batch < self.len()).then(|| &self.examples[self.bounds[batch]..self.bounds[batch + 1]])
    }

    /// The examples of each batch.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &[usize]> {
        self.bounds.windows(2).map(|bounds| &self.examples[bounds[0]..bounds[1]])
    }
}

/// Best-fit decreasing: each example, longest first, joins the fullest pack that has room for it.
///
/// `order` decides only among equal lengths, so the number of packs does not depend on it.
pub(crate) fn pack(lengths: &[usize], capacity: usize, order: Order) -> Vec<Vec<usize>> {
    let mut examples = order.permutation(lengths.len(), Purpose::Examples);
    examples.sort_by_key(|&example| Reverse(lengths[example]));
    let mut packs: Vec<Vec<usize>> = Vec::new();
    let mut by_room = BTreeSet::new();
    for example in examples {
        let length = lengths[example];
        let (room, pack) = by_room.range((length, 0)..).next().copied().unwrap_or((capacity, packs.len()));
        if !by_room.remove(&(room, pack)) {
            packs.push(Vec::new());
        }
        packs[pack].push(example);
        by_room.insert((room.saturating_sub(length), pack));
    }
    packs.iter_mut().for_each(|pack| pack.sort_unstable());
    packs.sort_unstable_by_key(|pack| pack[0]);
    packs
}
