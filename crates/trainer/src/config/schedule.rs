//! How long a run is, and its learning rate at each step.

use std::f64::consts::PI;

use clap::{Args, ValueEnum};
use serde::{Deserialize, Serialize};

use super::{require, require_not_negative, spelling};
use crate::{Error, Result};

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

    /// The highest learning rate [default: 2e-4 for SFT and distill, 1e-4 for ORPO, else 1e-5]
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

    /// Where the linear, cosine and polynomial schedules end
    #[arg(long, alias = "min-lr", value_name = "RATE", default_value_t = 0.0)]
    pub min_learning_rate: f64,

    /// The schedule's own settings, as a JSON object with transformers' keys, such as {"min_lr_rate": 0.1}
    #[arg(long, value_name = "JSON", value_parser = |text: &str| serde_json::from_str::<SchedulerKwargs>(text))]
    pub lr_scheduler_kwargs: Option<SchedulerKwargs>,
}

/// A schedule's own settings, under transformers' names and with its defaults.
#[derive(Debug, Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
#[non_exhaustive]
pub struct SchedulerKwargs {
    /// The lowest rate.
    #[serde(alias = "lr_end")]
    pub min_lr: Option<f64>,
    /// The same, as a share of the highest.
    #[serde(alias = "min_lr_ratio")]
    pub min_lr_rate: Option<f64>,
    /// A cosine's waves, or its restarts.
    pub num_cycles: Option<f64>,
    /// The polynomial's degree.
    pub power: Option<f64>,
    /// The steps over which the inverse square root falls to 71%.
    pub timescale: Option<f64>,
    /// The steps of `warmup_stable_decay` at the highest rate.
    pub num_stable_steps: Option<f64>,
    /// Its steps of decay.
    pub num_decay_steps: Option<f64>,
    /// The shape of its warm-up.
    pub warmup_type: Option<Ramp>,
    /// The shape of its decay.
    pub decay_type: Option<Ramp>,
}

/// How a rate goes from one level to another.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
#[allow(missing_docs)]
pub enum Ramp {
    Linear,
    Cosine,
    #[serde(rename = "1-sqrt")]
    OneMinusSqrt,
}

impl Ramp {
    /// From 1 to 0, as `progress` goes from 0 to 1.
    fn fall(self, progress: f64, cycles: f64) -> f64 {
        match self {
            Self::Linear => 1.0 - progress,
            Self::Cosine => 0.5 * (1.0 + (PI * (2.0 * cycles) * progress).cos()),
            Self::OneMinusSqrt => 1.0 - progress.sqrt(),
        }
    }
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
    /// The same as cosine, but a step ahead, so that the first step has a rate
    CosineWarmupWithMinLr,
    /// Along half a cosine wave, num_cycles times
    CosineWithRestarts,
    /// As the share of the run that is left, to a power
    Polynomial,
    /// As one over the square root of the step
    InverseSqrt,
    /// Not until the last num_decay_steps
    WarmupStableDecay,
}

impl Scheduler {
    /// The [`SchedulerKwargs`] that it reads.
    fn keys(self) -> &'static str {
        match self {
            Self::Constant | Self::ConstantWithWarmup => "",
            Self::Linear => "min_lr min_lr_rate",
            Self::Cosine | Self::CosineWarmupWithMinLr | Self::CosineWithRestarts => {
                "min_lr min_lr_rate num_cycles"
            }
            Self::Polynomial => "min_lr min_lr_rate power",
            Self::InverseSqrt => "timescale",
            Self::WarmupStableDecay => {
                "min_lr min_lr_rate num_cycles num_stable_steps num_decay_steps warmup_type decay_type"
            }
        }
    }
}

impl ScheduleOptions {
    pub(crate) fn validate(&self, peak: f64) -> Result<()> {
        require_not_negative("learning-rate", peak)?;
        require_not_negative("warmup-steps", self.warmup_steps)?;
        require((0.0..=1.0).contains(&self.warmup_ratio), "warmup-ratio", self.warmup_ratio, "from 0 to 1")?;
        let lowest = self.min_learning_rate;
        require((0.0..=peak).contains(&lowest), "min-learning-rate", lowest, "from 0 to the learning rate")?;
        self.validate_kwargs(peak)?;
        let steps = self.max_steps.unwrap_or(0);
        require(steps >= -1, "max-steps", steps, "positive, or 0 or -1 to go by epochs")?;
        let epochs = self.num_train_epochs;
        Ok(require(
            steps > 0 || epochs > 0.0 && epochs <= 1e9,
            "num-train-epochs",
            epochs,
            "a positive number",
        )?)
    }

    fn validate_kwargs(&self, peak: f64) -> Result<()> {
        const OPTION: &str = "lr-scheduler-kwargs";
        let (kwargs, scheduler) = (self.lr_scheduler_kwargs.unwrap_or_default(), self.lr_scheduler_type);
        let given = serde_json::json!(kwargs);
        for (key, value) in given.as_object().into_iter().flatten().filter(|(_, value)| !value.is_null()) {
            if !scheduler.keys().split(' ').any(|own| own == key) {
                return Err(Error::option(
                    OPTION,
                    format!("the {} schedule has no {key}", spelling(&scheduler)),
                ));
            }
            require_not_negative(OPTION, value.as_f64().unwrap_or(0.0))?;
        }
        let floors = [kwargs.min_lr.is_some(), kwargs.min_lr_rate.is_some(), self.min_learning_rate > 0.0];
        let faults = [
            (floors.into_iter().filter(|is_given| *is_given).count() > 1, "give the lowest rate only once"),
            (self.lowest(peak) > peak, "the lowest rate is above the learning rate"),
            (kwargs.timescale == Some(0.0), "timescale must be positive"),
            (
                scheduler == Scheduler::WarmupStableDecay && kwargs.num_decay_steps.is_none(),
                r#"warmup_stable_decay needs its steps of decay, as in {"num_decay_steps": 100}"#,
            ),
        ];
        faults
            .into_iter()
            .find(|fault| fault.0)
            .map_or(Ok(()), |(_, cause)| Err(Error::option(OPTION, cause)))
    }

    fn lowest(&self, peak: f64) -> f64 {
        let kwargs = self.lr_scheduler_kwargs.unwrap_or_default();
        let usual = if self.lr_scheduler_type == Scheduler::Polynomial { peak.min(1e-7) } else { 0.0 };
        let own = Some(self.min_learning_rate).filter(|rate| *rate > 0.0);
        kwargs.min_lr.or(kwargs.min_lr_rate.map(|share| share * peak)).or(own).unwrap_or(usual)
    }

    /// The options that this schedule has no use for, by their fields' names.
    pub(crate) fn unread_options(&self) -> &'static [&'static str] {
        match self.lr_scheduler_type {
            Scheduler::Constant => &["min_learning_rate", "warmup_ratio", "warmup_steps"],
            Scheduler::ConstantWithWarmup | Scheduler::InverseSqrt => &["min_learning_rate"],
            _ => &[],
        }
    }

    /// A warning of one of those that was given.
    pub(crate) fn idle_option(&self) -> Option<&'static str> {
        let is_unread = |name| self.unread_options().contains(&name);
        if is_unread("warmup_steps") && self.warmup_steps + self.warmup_ratio > 0.0 {
            Some(
                "the constant schedule has no warm-up; for one, use --lr-scheduler-type constant_with_warmup",
            )
        } else if is_unread("min_learning_rate") && self.min_learning_rate > 0.0 {
            Some("this schedule has no lowest rate, so --min-learning-rate has no effect")
        } else {
            None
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
        let (kwargs, lowest) = (self.lr_scheduler_kwargs.unwrap_or_default(), self.lowest(peak));
        let done = done + f64::from(self.lr_scheduler_type == Scheduler::CosineWarmupWithMinLr);
        let (progress, waves) =
            ((done - warmup) / (total - warmup).max(1.0), kwargs.num_cycles.unwrap_or(0.5));
        let height = match self.lr_scheduler_type {
            Scheduler::Constant => return peak,
            Scheduler::WarmupStableDecay if done < warmup => {
                kwargs.warmup_type.unwrap_or(Ramp::Linear).fall(1.0 - done / warmup, 0.5)
            }
            _ if done < warmup => return peak * (done / warmup),
            Scheduler::ConstantWithWarmup => return peak,
            Scheduler::InverseSqrt => {
                let timescale = kwargs.timescale.unwrap_or(if warmup > 0.0 { warmup } else { 10_000.0 });
                return peak / ((done - warmup) / timescale + 1.0).sqrt();
            }
            Scheduler::Linear => 1.0 - progress,
            Scheduler::Cosine | Scheduler::CosineWarmupWithMinLr => Ramp::Cosine.fall(progress, waves),
            Scheduler::CosineWithRestarts => {
                Ramp::Cosine.fall(kwargs.num_cycles.unwrap_or(1.0) * progress % 1.0, 0.5)
            }
            Scheduler::Polynomial => (1.0 - progress).powf(kwargs.power.unwrap_or(1.0)),
            Scheduler::WarmupStableDecay => {
                let decay = kwargs.num_decay_steps.unwrap_or(0.0);
                match done - kwargs.num_stable_steps.map_or(total - decay, |stable| warmup + stable) {
                    ..0.0 => 1.0,
                    since if since < decay => {
                        kwargs.decay_type.unwrap_or(Ramp::Cosine).fall(since / decay, waves)
                    }
                    _ => 0.0,
                }
            }
        };
        lowest + (peak - lowest) * height.max(0.0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_schedule_has_transformers_rates() {
        let cases: Vec<serde_json::Value> =
            serde_json::from_str(include_str!("../../../test-support/fixtures/schedules.json")).unwrap();
        assert!(!cases.is_empty());
        for case in cases {
            let options = ScheduleOptions {
                lr_scheduler_type: Scheduler::from_str(case["name"].as_str().unwrap(), false).unwrap(),
                lr_scheduler_kwargs: serde_json::from_value(case["kwargs"].clone()).unwrap(),
                warmup_steps: case["warmup"].as_f64().unwrap(),
                ..Default::default()
            };
            options.validate(1e-3).unwrap();
            let rates = case["rates"].as_array().unwrap();
            for (done, expected) in rates.iter().enumerate() {
                let found = options.rate(1e-3, done as u64, rates.len() as u64);
                assert!((found - expected.as_f64().unwrap()).abs() < 1e-15, "step {done}: {found}; {case}");
            }
        }
    }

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
