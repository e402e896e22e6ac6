//! Each of the program's commands as a function. Nothing else in the crate imports these.

mod bench;
mod evaluate;
mod export;
mod plan;
mod prepare;
mod push;
mod report;
mod serve;
mod sweep;
mod synth;
mod train;
mod validate;
mod workers;

pub use bench::{
    Benchmark, GenerationBenchmark, GenerationRate, KernelTime, MatmulRate, StepResult, bench,
    bench_generation,
};
pub use evaluate::evaluate;
pub use export::{Drift, Exported, Fidelity, OutputDrift, export};
pub use plan::plan;
pub use prepare::{Prepared, prepare};
pub use push::{Pushed, push};
pub use report::write_report;
pub use serve::serve;
pub use sweep::{Axis, Trial, sweep};
pub use synth::{SynthReport, synthesize};
pub use train::{train, train_with};
pub use workers::host_workers;

use crate::{Diagnosis, DoctorConfig, Event};

/// Lists the devices and libraries, and runs every kernel against its reference on the chosen device.
pub fn doctor(config: &DoctorConfig, mut on_event: impl FnMut(Event)) -> Diagnosis {
    engine::doctor(config, |event| on_event(event.into()))
}
