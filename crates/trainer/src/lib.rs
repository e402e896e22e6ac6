//! LoRA and QLoRA fine-tuning of language models.
//!
//! The upper level takes a config and runs it:
//!
//! ```
//! use trainer::{DeviceChoice, LoraConfig, TrainConfig};
//!
//! # let (model, chats) = ("../test-support/fixtures/qwen3", "../test-support/fixtures/chats.jsonl");
//! # let folder = tempfile::tempdir()?;
//! # let output = folder.path();
//! let mut config = TrainConfig::sft(model, chats).with_lora(LoraConfig::new(8)).with_output_dir(output);
//! config.model.device = DeviceChoice::Cpu;
//! config.schedule.max_steps = Some(3);
//! # config.data.dataset_cache_dir = Some(output.join("cache"));
//!
//! let report = trainer::train(&config, |event| println!("{event}"))?;
//! assert!(report.adapter_dir.join("adapter_model.safetensors").exists());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! A [`Run`] takes a [`TrainingMethod`] of your own too. The lower level is a [`Trainer`] and its three verbs, which
//! methods are written on. Neither level shows a burn type: the backend is chosen at run time. Nothing here prints;
//! what happens arrives as [`Event`]s.

mod bridge;
mod commands;
mod config;
mod error;
mod evaluation;
mod event;
mod inputs;
mod job;
mod memory;
mod methods;
mod processes;
mod run;
mod stored;
mod text;
mod turns;
mod verbs;

pub use chat_data::{self, Message, Sequence};
pub use commands::*;
pub use config::*;
pub use engine::{
    self, AdapterInfo, Batch, Diagnosis, Finding, Finish, KernelVerdict, Predictions, Prompt, StepStats,
    World, host_self_checks,
};
pub use error::{Error, Result};
pub use evaluation::{Evaluation, Scores};
pub use event::{Event, Events, Phase, RunPlan, StepLog};
pub use lora::{LoraConfig, Targets};
pub use memory::{Communication, MemoryParts, MemoryPlan};
pub use methods::{Environment, HeldOut, Step, StepOutcome, ToolError, TrainingMethod, Workload, passes};
pub use objectives::{self, CrossEntropy, Loss, Objective};
pub use processes::is_main_process;
pub use run::{Base, Report, Run};
pub use serde_json;
pub use verbs::{Completion, Trainer};

/// For a program that puts the configs on a `clap` command of its own, and takes flags as `temper` does.
pub mod command_line {
    pub use crate::config::sources::{is_config_file, lenient, respell_flags, suggestion};
}
