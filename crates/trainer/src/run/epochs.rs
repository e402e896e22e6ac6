//! Which examples each step takes. It depends only on the step's number, so a run can start anywhere.

use chat_data::{Dataset, Order, Plan};

use crate::{Error, Result, TrainConfig};

pub(super) struct Epochs<'a> {
    dataset: &'a Dataset,
    config: &'a TrainConfig,
    epoch: u64,
    plan: Plan,
}

fn plan(dataset: &Dataset, config: &TrainConfig, epoch: u64) -> Plan {
    let order = if config.shuffle { Order::Shuffled { seed: config.seed, epoch } } else { Order::Sequential };
    dataset.plan(order, config.per_device_train_batch_size)
}

impl<'a> Epochs<'a> {
    pub fn new(dataset: &'a Dataset, config: &'a TrainConfig) -> Result<Self> {
        let plan = plan(dataset, config, 0);
        if plan.is_empty() {
            return Err(Error::option(
                "dataloader-drop-last",
                "the data does not fill one batch; lower the batch size",
            ));
        }
        Ok(Self { dataset, config, epoch: 0, plan })
    }

    /// As in transformers, an epoch's last step may have fewer batches.
    pub fn steps_per_epoch(&self) -> u64 {
        self.plan.len().div_ceil(self.config.gradient_accumulation_steps) as u64
    }

    /// The examples of each batch of the step that follows `done` steps.
    pub fn batches(&mut self, done: u64) -> Vec<&[usize]> {
        let (epoch, step) = (done / self.steps_per_epoch(), done % self.steps_per_epoch());
        if epoch != self.epoch {
            (self.epoch, self.plan) = (epoch, plan(self.dataset, self.config, epoch));
        }
        let count = self.config.gradient_accumulation_steps;
        (step as usize * count..).take(count).map_while(|batch| self.plan.get(batch)).collect()
    }
}
