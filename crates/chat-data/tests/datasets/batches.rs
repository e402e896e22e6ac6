//! Plans and packs.

use chat_data::{Dataset, Order};
use rand::prelude::*;
use serde_json::{Value, json};

use crate::support::Bench;

const SHUFFLED: Order = Order::Shuffled { seed: 42, epoch: 0 };

/// A row of `length` tokens, BOS and EOS among them.
fn row(length: usize) -> Value {
    json!({"text": "X".repeat(length - 2)})
}

fn batches(dataset: &Dataset, order: Order, size: usize) -> Vec<Vec<usize>> {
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
fn every_epoch_holds_each_example_once_and_no_pack_is_too_long() {
    let mut rng = StdRng::seed_from_u64(7);
    let mut bench = Bench::new();
    for _ in 0..20 {
        (bench.options.packing, bench.options.max_length) = (rng.random(), rng.random_range(30..90));
        let lengths: Vec<usize> = (0..rng.random_range(30..200)).map(|_| rng.random_range(3..=30)).collect();
        let dataset = bench.load(&lengths.iter().copied().map(row).collect::<Vec<_>>()).unwrap();
        let (seed, size) = (rng.random(), rng.random_range(1..4));
        let [first, again, second] =
            [0, 0, 1].map(|epoch| batches(&dataset, Order::Shuffled { seed, epoch }, size));
        assert!(first == again && first != second && first.len() == second.len());

        let mut seen = second.concat();
        seen.sort_unstable();
        assert!(seen.into_iter().eq(0..lengths.len()));
        for examples in second {
            let found: Vec<_> =
                examples.iter().map(|&at| dataset.example(at).sequence.tokens().len()).collect();
            assert!(found.iter().eq(examples.iter().map(|&example| &lengths[example])));
            assert!(found.iter().sum::<usize>() <= size * bench.options.max_length);
        }
    }
}
