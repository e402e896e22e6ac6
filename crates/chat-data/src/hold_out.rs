//! Which rows are held out for evaluation.

use std::collections::{HashMap, HashSet};

use crate::plan::Purpose;
use crate::store::Store;
use crate::{DataError, Order, Result};

/// Whether each of the store's rows is held out. With `legacy`, each row that gave an example stands alone.
pub(crate) fn rows(store: &Store, split: f64, seed: u64, legacy: bool) -> Result<Vec<bool>> {
    let prompts = store.prompts();
    let mut rows: Vec<usize> = match legacy {
        true => (0..store.len()).map(|example| store.entry(example).row as usize).collect(),
        false => (0..prompts.len()).collect(),
    };
    rows.dedup();
    let group = |row: usize| if legacy { row as u64 } else { u64::from_le_bytes(prompts[row]) };

    let total = rows.len();
    // Rounded up, but not by the error of the product: 0.07 of 100 rows is 7.
    let count =
        if split < 1.0 { ((split * total as f64 - 1e-9).ceil() as usize).max(1) } else { split as usize };
    if count >= total {
        return Err(refusal(format!(
            "holding out {count} of {total} rows leaves none to train on; hold out fewer"
        )));
    }
    let order = Order::Shuffled { seed, epoch: 0 }.permutation(total, Purpose::HeldOut);
    let shuffled = || order.iter().map(|&place| group(rows[place]));

    let mut groups: Vec<u64> = shuffled().collect();
    groups.sort_unstable();
    let repeated: HashMap<u64, usize> =
        groups.chunk_by(u64::eq).filter(|same| same.len() > 1).map(|same| (same[0], same.len())).collect();
    let size = |group: &u64| repeated.get(group).copied().unwrap_or(1);
    if size(&groups[0]) == total {
        return Err(refusal(
            "every row has the same prompt, so none is new to the model; give --eval-dataset",
        ));
    }

    let (mut chosen, mut left) = (HashSet::new(), count);
    for group in shuffled() {
        if size(&group) <= left && chosen.insert(group) {
            left -= size(&group);
        }
    }
    if chosen.is_empty() {
        chosen.extend(shuffled().min_by_key(size));
    }
    Ok((0..prompts.len()).map(|row| chosen.contains(&group(row))).collect())
}

pub(crate) fn refusal(cause: impl Into<String>) -> DataError {
    DataError::Option { option: "eval-split", cause: cause.into() }
}
