//! How long a run is, and its learning rate at each step.

use std::f64::consts::PI;

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::{require, require_not_negative};
use crate::Result;

/// A run's length and learning rate, as transformers defines them.
#[derive(Debug, Clone, PartialEq, Args, Serialize, Deserialize)]
#[command(about = None, long_about = None, next_help_heading = "Schedule")]
#[serde(default)]
#[non_exhaustive]
pub struct ScheduleOptions {
    /// The optimiser steps to take; if positive, it wins over the epochs
    #[arg(long, value_name = "STEPS")]
    pub max_steps: Option<i64>,

    /// The passes over the data, which may be a fraction
    #[arg(long, alias = "epochs", value_name = "EPOCHS", default_value_t = 1.0)]
    pub num_train_epochs: f64,

    /// The highest learning rate [default: 2e-4 for SFT, 1e-5 for DPO and GRPO]
    #[arg(long, alias = "lr", value_name = "RATE")]
    pub learning_rate: Option<f64>,

    /// How the learning rate falls after the warm-up
    #[arg(long, value_enum, default_value_t)]
    pub lr_scheduler_type: Scheduler,

    /// The steps over which the rate rises from 0; below 1, a share of the run
    #[arg(long, value_name = "STEPS", default_value_t = 0.0)]
    pub warmup_steps: f64,

    /// The warm-up as a share of the run; a positive --warmup-steps wins
    #[arg(long, value_name = "SHARE", default_value_t = 0.0)]
    pub warmup_ratio: f64,

    /// Where the linear and cosine schedules end
    #[arg(long, alias = "min-lr", value_name = "RATE", default_value_t = 0.0)]
    pub min_learning_rate: f64,
}

/// How the learning rate falls.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[value(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Scheduler {
    /// In a straight line
    #[default]
    Linear,
    /// Along half a cosine wave
    #[value(alias = "cosine_with_min_lr")]
    Cosine,
    /// Not at all, and with no warm-up
    Constant,
    /// Not at all, after the warm-up
    #[value(alias = "constant-with-warmup")]
    ConstantWithWarmup,
}

impl ScheduleOptions {
    pub(crate) fn validate(&self, peak: f64) -> Result<()> {
        require_not_negative("learning-rate", peak)?;
        require_not_negative("warmup-steps", self.warmup_steps)?;
        require((0.0..=1.0).contains(&self.warmup_ratio), "warmup-ratio", self.warmup_ratio, "from 0 to 1")?;
        let lowest = self.min_learning_rate;
        require((0.0..=peak).contains(&lowest), "min-learning-rate", lowest, "from 0 to the learning rate")?;
        let steps = self.max_steps.unwrap_or(0);
        require(steps >= -1, "max-steps", steps, "positive, or 0 or -1 to go by epochs")?;
        let epochs = self.num_train_epochs;
        require(steps > 0 || epochs > 0.0 && epochs <= 1e9, "num-train-epochs", epochs, "a positive number")
    }

    /// The options that this schedule has no use for.
    pub(crate) fn idle_option(&self) -> Option<&'static str> {
        match self.lr_scheduler_type {
            Scheduler::Constant if self.warmup_steps + self.warmup_ratio > 0.0 => Some(
                "the constant schedule has no warm-up; for one, use --lr-scheduler-type constant_with_warmup",
            ),
            Scheduler::Constant | Scheduler::ConstantWithWarmup if self.min_learning_rate > 0.0 => {
                Some("a constant schedule never falls, so --min-learning-rate has no effect")
            }
            _ => None,
        }
    }

    pub(crate) fn total_steps(&self, steps_per_epoch: u64) -> u64 {
        match self.max_steps {
            Some(steps @ 1..) => steps as u64,
            _ => (self.num_train_epochs * steps_per_epoch as f64).ceil() as u64,
        }
    }

    /// The learning rate after `done` of `total` steps.
    pub(crate) fn rate(&self, peak: f64, done: u64, total: u64) -> f64 {
        let (done, total) = (done as f64, total as f64);
        let warmup = match self.warmup_steps {
            0.0 => (total * self.warmup_ratio).ceil(),
            share @ ..1.0 => (total * share).ceil(),
            steps => steps.floor(),
        };
        let progress = (done - warmup) / (total - warmup).max(1.0);
        let height = match self.lr_scheduler_type {
            Scheduler::Constant => return peak,
            _ if done < warmup => return peak * (done / warmup),
            Scheduler::ConstantWithWarmup => return peak,
            Scheduler::Linear => 1.0 - progress,
            Scheduler::Cosine => 0.5 * (1.0 + (PI * progress).cos()),
        };
        self.min_learning_rate + (peak - self.min_learning_rate) * height.max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fractional_epochs_round_up_and_steps_win() {
        let mut options = ScheduleOptions { num_train_epochs: 1.5, ..Default::default() };
        assert_eq!(options.total_steps(7), 11);
        for (max_steps, total) in [(-1, 11), (0, 11), (3, 3)] {
            options.max_steps = Some(max_steps);
            assert_eq!(options.total_steps(7), total);
        }
    }

    #[test]
    fn a_warm_up_share_rounds_up_and_the_rate_ends_at_its_floor() {
        let options = ScheduleOptions { warmup_ratio: 0.3, min_learning_rate: 4.0, ..Default::default() };
        let rates = |options: &ScheduleOptions| [0, 1, 2, 3, 6].map(|done| options.rate(8.0, done, 6));
        assert_eq!(rates(&options), [0.0, 4.0, 8.0, 7.0, 4.0]);
        assert_eq!(
            rates(&ScheduleOptions { warmup_steps: 4.0, ..options.clone() }),
            [0.0, 2.0, 4.0, 6.0, 4.0]
        );
        assert_eq!(rates(&ScheduleOptions { lr_scheduler_type: Scheduler::Constant, ..options }), [8.0; 5]);
    }
}
