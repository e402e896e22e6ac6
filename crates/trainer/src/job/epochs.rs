//! Which examples each step takes. It depends only on the step's number, so a run can start anywhere.

use chat_data::{BatchPlan, Dataset, Order};

use crate::methods::Workload;
use crate::{Error, Result, TrainConfig};

pub(crate) struct Epochs {
    dataset: Dataset,
    /// `None` keeps the files' order.
    seed: Option<u64>,
    batch_size: usize,
    batches_per_step: usize,
    /// The steps in a row that take the same examples.
    repeats: u64,
    epoch: u64,
    plan: BatchPlan,
}

fn order(seed: Option<u64>, epoch: u64) -> Order {
    seed.map_or(Order::Sequential, |seed| Order::Shuffled { seed, epoch })
}

impl Epochs {
    pub fn new(dataset: &Dataset, config: &TrainConfig, workload: &Workload) -> Result<Self> {
        let (batch_size, batches_per_step, repeats) = (workload.examples, workload.batches, workload.repeats);
        let seed = config.shuffle.then(|| config.data_seed());
        let plan = dataset.plan(order(seed, 0), batch_size);
        if plan.is_empty() {
            return Err(Error::option(
                "dataloader-drop-last",
                "the data does not fill one batch; lower the batch size",
            ));
        }
        Ok(Self { dataset: dataset.clone(), seed, batch_size, batches_per_step, repeats, epoch: 0, plan })
    }

    /// As in transformers, an epoch's last step may have fewer batches.
    pub fn steps_per_epoch(&self) -> u64 {
        self.plan.len().div_ceil(self.batches_per_step) as u64 * self.repeats
    }

    /// The examples of each batch of the step that follows `done` steps.
    pub fn batches(&mut self, done: u64) -> Vec<&[usize]> {
        let (epoch, step) = (done / self.steps_per_epoch(), done % self.steps_per_epoch() / self.repeats);
        if epoch != self.epoch {
            (self.epoch, self.plan) = (epoch, self.dataset.plan(order(self.seed, epoch), self.batch_size));
        }
        (step as usize * self.batches_per_step..)
            .take(self.batches_per_step)
            .map_while(|batch| self.plan.get(batch))
            .collect()
    }
}
