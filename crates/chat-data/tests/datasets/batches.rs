//! Plans and packs.

use chat_data::{Dataset, Order};
use serde_json::{Value, json};

use crate::support::Bench;

const SHUFFLED: Order = Order::Shuffled { seed: 42, epoch: 0 };

/// A row of `length` tokens, BOS and EOS among them.
pub fn row(length: usize) -> Value {
    json!({"text": "X".repeat(length - 2)})
}

pub fn batches(dataset: &Dataset, order: Order, size: usize) -> Vec<Vec<usize>> {
    dataset.plan(order, size).iter().map(<[usize]>::to_vec).collect()
}

#[test]
fn batches_follow_the_files_and_the_last_may_be_dropped() {
    let mut bench = Bench::new();
    let rows = [3, 4, 5, 6, 7].map(row);
    let dataset = bench.load(&rows).unwrap();
    assert_eq!(batches(&dataset, Order::Sequential, 2), [vec![0, 1], vec![2, 3], vec![4]]);
    let plan = dataset.plan(Order::Sequential, 2);
    assert_eq!((plan.get(1), plan.get(3)), (Some(&[2, 3][..]), None));

    bench.options.dataloader_drop_last = true;
    let path = bench.write_rows("rows.jsonl", &rows);
    let splits = bench.loader().for_training(&[&path], &[&path]).unwrap();
    assert_eq!(batches(&splits.train, Order::Sequential, 2), [[0, 1], [2, 3]]);
    assert!(splits.train.plan(SHUFFLED, 6).is_empty());
    assert_eq!(splits.eval.unwrap().plan(Order::Sequential, 2).len(), 3);
}

#[test]
fn a_shuffle_is_the_same_in_every_version() {
    // In Python: sorted(range(8), key=lambda i: xxhash.xxh3_64_intdigest(struct.pack("<4Q", 42, 0, 0, i)))
    let dataset = Bench::new().load(&vec![row(3); 8]).unwrap();
    assert_eq!(batches(&dataset, SHUFFLED, 8), [[5, 2, 1, 7, 6, 3, 4, 0]]);
    assert_ne!(batches(&dataset, Order::Shuffled { seed: 42, epoch: 1 }, 8), batches(&dataset, SHUFFLED, 8));
}

#[test]
fn an_example_joins_the_fullest_pack_that_has_room() {
    let mut bench = Bench::new();
    (bench.options.packing, bench.options.max_length) = (true, 20);
    // 13 leaves room for 7, and 9 + 8 for 3: first fit would put the 3 with the 13.
    let dataset = bench.load(&[3, 13, 8, 9].map(row)).unwrap();
    assert_eq!(batches(&dataset, Order::Sequential, 1), [vec![0, 2, 3], vec![1]]);
    assert_eq!(dataset.summary().packs, Some(2));
}

#[test]
fn each_epoch_takes_the_packs_in_another_order() {
    let mut bench = Bench::new();
    (bench.options.packing, bench.options.max_length) = (true, 30);
    // No two lengths are equal, so the packs themselves are the same in every epoch.
    let dataset = bench.load(&(3..=30).map(row).collect::<Vec<_>>()).unwrap();
    assert_ne!(batches(&dataset, Order::Shuffled { seed: 42, epoch: 1 }, 1), batches(&dataset, SHUFFLED, 1));
}
