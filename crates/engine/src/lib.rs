//! A model and its adapter on a device, with three verbs that work on token ids.
//!
//! ```
//! use chat_data::Sequence;
//! use engine::{Batch, Device, DeviceChoice, Engine, Precision};
//! use models::{LoadOptions, Quantization};
//!
//! # let folder = std::path::Path::new("../test-support/fixtures/qwen3");
//! let (device, _description) = Device::choose(DeviceChoice::Cpu)?;
//! let options = LoadOptions::new(Quantization::Nf4, Precision::Bf16.dtype());
//! let mut engine = Engine::load(folder, &options, device, &mut |_| {})?;
//! engine.new_adapter(lora::LoraConfig::new(8), 42)?;
//!
//! let batch = Batch::from_iter([Sequence::new(vec![5, 6, 7, 8], 1)]);
//! engine.forward_backward(&batch, &objectives::CrossEntropy)?;
//! assert!(engine.optim_step(1e-3)?.updated);
//! # Ok::<(), engine::Error>(())
//! ```
//!
//! Each backend is compiled here, behind types that name none. So code that uses this crate is rebuilt
//! without compiling a kernel. The `trainer` crate adds tokenizers, the Hub and whole runs.

mod batch;
mod collective;
mod device;
mod error;
mod event;
mod executor;
mod optimizer;
pub mod option_checks;
mod precision;
mod sampling;
mod verbs;

pub use batch::Batch;
pub use collective::{MpiLauncher, Placement, World};
pub use device::{
    Device, DeviceChoice, Diagnosis, DoctorConfig, Finding, KernelVerdict, Purpose, doctor, host_self_checks,
};
pub use error::{Error, Failure, FailureKind, Result};
pub use event::Event;
pub use executor::{AdapterChoice, AdapterInfo, Policy};
pub use kernels::Divergence;
pub use optimizer::{LossScale, MomentStorage, Optimizer, OptimizerOptions};
pub use precision::Precision;
pub use sampling::{Finish, Generated, Progress, Prompt, Request, Sampling, Scheduler, Token};
pub use verbs::{Engine, Predictions, StepStats};
