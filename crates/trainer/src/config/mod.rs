//! The settings. They are the program's flags too, and their comments are its help.

mod adapter;
mod bytes;
mod distill;
mod export;
mod grpo;
mod method;
mod model;
mod monitor;
mod parallel;
mod push;
mod schedule;
mod serve;
pub(crate) mod sources;
mod synth;
mod train;

pub use adapter::{AdapterKeys, LoraInit, LoraOptions};
pub use bytes::Bytes;
pub use distill::DistillOptions;
pub(crate) use engine::option_checks::{require, require_count, require_not_negative};
pub use engine::{DeviceChoice, DoctorConfig, Optimizer, OptimizerOptions, Precision, Sampling};
pub use export::{ExportConfig, ExportFormat, GgufType, MergeBase};
pub use grpo::{GrpoOptions, RatioLevel, ScaleRewards};
pub(crate) use grpo::{NamedReward, has_judge, named_rewards};
pub use method::{DpoOptions, KtoOptions, LossType, Method, MethodOptions};
pub use model::{ModelOptions, Quantization};
pub(crate) use monitor::Every;
pub use monitor::{CheckpointOptions, EvaluationOptions, LoggingOptions, ReportTo, Strategy};
pub use parallel::ParallelOptions;
pub use push::{PushConfig, PushOptions, RepositoryOptions};
pub use schedule::{Ramp, ScheduleOptions, Scheduler, SchedulerKwargs};
pub use serve::{ApiKey, ServeConfig, ServerOptions};
pub use sources::Layers;
pub use synth::{SynthConfig, SyntheticOptions, TeacherOptions};
pub(crate) use train::require_dataset;
pub use train::{EvalConfig, TrainConfig};

/// Makes each group's `Default` the defaults of its flags, so that they are stated once.
macro_rules! default_from_flags {
    ($($options:ty),*) => {$(
        impl Default for $options {
            fn default() -> Self {
                let command = <Self as clap::Args>::augment_args(clap::Command::new("defaults"));
                clap::FromArgMatches::from_arg_matches(&command.get_matches_from(["defaults"]))
                    .expect("every flag is optional")
            }
        }
    )*};
}
default_from_flags!(
    CheckpointOptions,
    DistillOptions,
    DpoOptions,
    EvaluationOptions,
    GrpoOptions,
    KtoOptions,
    LoggingOptions,
    MethodOptions,
    EvalConfig,
    LoraOptions,
    ModelOptions,
    ParallelOptions,
    PushOptions,
    RepositoryOptions,
    ScheduleOptions,
    SynthConfig,
    SyntheticOptions,
    TeacherOptions,
    TrainConfig
);

/// A choice as its flag spells it.
pub(crate) fn spelling(choice: &impl clap::ValueEnum) -> String {
    choice.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default()
}

/// The flags of `options` that do not have their defaults.
pub(crate) fn changed_options<T: Default + serde::Serialize>(options: &T) -> Vec<String> {
    let (given, defaults) = (serde_json::json!(options), serde_json::json!(T::default()));
    let changed = given.as_object().into_iter().flatten().filter(|(name, value)| defaults[name] != **value);
    changed.map(|(name, _)| name.replace('_', "-")).collect()
}

/// Whether `name` is the flag of one of the options in `T`.
pub(crate) fn has_option<T: Default + serde::Serialize>(name: &str) -> bool {
    serde_json::json!(T::default()).get(name.replace('-', "_")).is_some()
}
