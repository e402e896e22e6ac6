//! Development tasks. They drive the release `temper` program through its command line, as a user would.

mod bench;
mod calculator;
mod conda;
mod data;
#[cfg(target_os = "linux")]
mod devices;
mod dist;
mod examples;
mod export;
mod families;
mod fixtures;
mod fuzz;
mod gpu;
mod gsm8k;
mod journey;
mod llama_server;
mod methods;
mod orders;
mod parity;
mod plan;
mod process;
mod program;
mod push;
mod python;
mod quick_start;
mod release;
mod serve;
mod smoke;
mod synth;
mod trackers;
mod tutorial;
mod verdict;
mod workspace;

use std::process::ExitCode;

use clap::Parser;

/// The real model that the tasks train, unless told otherwise.
const MODEL: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";

/// Development tasks for temper.
#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Trains a real model for a few steps, and fails unless its held-out loss fell.
    Smoke(smoke::Args),
    /// Runs the commands of docs/tutorial.md in an empty folder, and checks their results.
    Tutorial(workspace::Binary),
    /// Takes two tasks from a CSV through training and every export to their real readers, and scores them there.
    Journey(journey::Args),
    /// Repeats the README's result: a small model learns to turn orders into JSON, on a CPU.
    Orders(orders::Args),
    /// Compares temper's numbers with those of transformers, PEFT, bitsandbytes and TRL.
    Parity(parity::Args),
    /// Compares temper's training speed and memory with theirs.
    Bench(bench::Args),
    /// Runs the GPU kernels on lavapipe and on a simulated CUDA card, and looks for register spills.
    GpuCheck(gpu::check::Args),
    /// Checks training on several processes: over MPI on the CPU, and on simulated cards.
    #[cfg(target_os = "linux")]
    Devices(devices::Args),
    /// Makes a folder that checks and measures temper on a GPU host with no Rust and no network.
    GpuBundle(gpu::bundle::Args),
    /// Checks that DPO, GRPO and 8-bit AdamW learn on a real model.
    Methods(methods::Args),
    /// Checks that GRPO teaches a real model to use a tool.
    Calculator(calculator::Args),
    /// Compares temper's tokens, masks and preparation time with those of transformers and TRL.
    Data(data::Args),
    /// Checks published configs, every kind of adapter in PEFT, LoftQ, and the memory that loading takes.
    Families(families::Args),
    /// Compares the memory that `temper plan` expects with the peaks of real runs.
    Plan(plan::Args),
    /// Makes data with a real `llama-server`, and trains on it by each method.
    Synth(synth::Args),
    /// Loads every kind of export in transformers and in llama.cpp.
    Export(export::Args),
    /// Uploads to a Hub on loopback, beside the official Python client.
    Push(push::Args),
    /// Runs the `openai` client, lm-eval and a crowd of clients against `temper serve` on loopback.
    Serve(serve::Args),
    /// Reports a run to a real MLflow server that is killed meanwhile, and to the W&B client's offline record.
    Trackers(workspace::Binary),
    /// Fuzzes the parsers.
    Fuzz(fuzz::Args),
    /// Makes the release archive, and runs the quick start from it.
    Dist(dist::Args),
    /// Installs the last commit, and builds crates that depend on it, outside the checkout.
    Release(release::Args),
    /// Writes the test fixtures again.
    Fixtures(workspace::Binary),
}

fn main() -> ExitCode {
    let result = match Task::parse() {
        Task::Smoke(args) => smoke::run(&args),
        Task::Tutorial(binary) => tutorial::run(&binary),
        Task::Journey(args) => journey::run(&args),
        Task::Orders(args) => orders::run(&args),
        Task::Parity(args) => parity::run(&args),
        Task::Bench(args) => bench::run(&args),
        Task::GpuCheck(args) => gpu::check::run(&args),
        #[cfg(target_os = "linux")]
        Task::Devices(args) => devices::run(&args),
        Task::GpuBundle(args) => gpu::bundle::run(&args),
        Task::Families(args) => families::run(&args),
        Task::Methods(args) => methods::run(&args),
        Task::Calculator(args) => calculator::run(&args),
        Task::Data(args) => data::run(&args),
        Task::Plan(args) => plan::run(&args),
        Task::Synth(args) => synth::run(&args),
        Task::Export(args) => export::run(&args),
        Task::Push(args) => push::run(&args),
        Task::Serve(args) => serve::run(&args),
        Task::Trackers(binary) => trackers::run(&binary),
        Task::Fuzz(args) => fuzz::run(&args),
        Task::Dist(args) => dist::run(&args),
        Task::Release(args) => release::run(&args),
        Task::Fixtures(binary) => fixtures::run(&binary),
    };
    match result {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}
