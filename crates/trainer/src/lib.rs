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
//! The lower level is a [`Trainer`] and its three verbs, for a loop or an [`Objective`] of your own.
//! Neither level shows a burn type: the backend is chosen at run time. Nothing here prints; what
//! happens arrives as [`Event`]s.

mod batch;
mod bench;
mod budget;
mod config;
mod data;
mod device;
mod engine;
mod error;
mod evaluate;
mod event;
mod exporting;
mod hub_dataset;
mod layers;
mod lineage;
mod memory;
mod methods;
mod optimizer_state;
mod output;
mod page;
mod plan;
mod publishing;
mod record;
mod run;
mod sample;
mod score;
mod signals;
mod source;
mod sweep;
mod synthesis;
mod turn_end;
mod verbs;

pub use batch::Batch;
pub use bench::{Benchmark, KernelTime, MatmulRate, bench};
pub use budget::MemoryParts;
pub use chat_data::{self, Message, Sequence};
pub use config::*;
pub use data::{Prepared, prepare};
pub use device::{Diagnosis, DoctorConfig, Finding, KernelVerdict, doctor};
pub use error::{Error, Result};
pub use evaluate::{Evaluation, evaluate};
pub use event::{Event, Phase, RunPlan, StepLog};
pub use exporting::*;
pub use layers::Layers;
#[doc(hidden)]
pub use layers::{is_config_file, lenient, respell_flags, suggestion};
pub use lora::{LoraConfig, Targets};
pub use objectives::{self, CrossEntropy, Loss, Objective};
pub use page::write_report;
pub use plan::{Plan, plan};
pub use publishing::*;
pub use run::{Base, Report, Run, train};
pub use sample::{Completion, Finish, Prompt};
pub use score::Scores;
#[cfg(unix)]
#[doc(hidden)]
pub use signals::is_signal_ignored;
pub use sweep::{Axis, Trial, sweep};
pub use synthesis::*;
pub use verbs::{StepStats, Trainer};
