//! The tokens that a run's passes must hold.

use chat_data::{Dataset, Order};

use crate::TrainConfig;
use crate::methods::Workload;

/// The tokens that go through the model together.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Load {
    /// In the longest example, which no pass can split.
    pub longest: usize,
    /// In the largest batch.
    pub batch: usize,
}

impl Load {
    /// That of the first epoch, or with no data, of examples at their limit.
    pub fn of(config: &TrainConfig, workload: &Workload, train: Option<&Dataset>) -> Self {
        // A step of one batch is shared out among the devices.
        let examples = workload.examples.div_ceil(config.parallel.devices().div_ceil(workload.batches));
        let Some(train) = train else {
            let [whole, least] = workload.tokens(config.data.max_length);
            return Self { longest: least, batch: whole.saturating_mul(examples) };
        };
        let lengths: Vec<usize> = train.lengths().collect();
        let order = if config.shuffle {
            Order::Shuffled { seed: config.data_seed(), epoch: 0 }
        } else {
            Order::Sequential
        };
        let batches = train.plan(order, examples);
        let batch = batches
            .iter()
            .map(|examples| examples.iter().map(|index| workload.tokens(lengths[*index])[0]).sum())
            .max()
            .unwrap_or(0);
        Self { longest: workload.tokens(train.summary().longest)[1], batch }
    }
}
