//! `cargo xtask bench`: speed and memory on the CPU, beside the Python stack and llama.cpp at their fastest.

mod generation;
mod llama_cpp;
mod memory;
mod processor;
mod races;

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::ValueEnum;

use crate::families::Shape;
use crate::program::{Options, Program};
use crate::python::Python;
use crate::verdict::Verdict;
use crate::workspace::Binary;
use crate::{gpu, gsm8k};
use processor::Processor;

const SEQUENCES_PER_STEP: usize = 8;

#[derive(clap::Args)]
pub struct Args {
    /// The folder that holds datasets/gsm8k_train.jsonl.
    data: PathBuf,
    /// Runs only these parts. All of them take 30 to 60 minutes on two cores.
    #[arg(long, value_enum, num_args = 1..)]
    only: Vec<Part>,
    /// A folder or a Hub name. The model needs a chat template.
    #[arg(long, default_value = "HuggingFaceTB/SmolLM2-360M-Instruct")]
    model: String,
    /// Keeps both programs to AVX2, as on a processor that has nothing wider.
    #[arg(long)]
    avx2: bool,
    /// The examples in one of the peer's SFT passes: 1, 2, 4 or 8. One at a time spares it its padding.
    #[arg(long, default_value_t = 1)]
    peer_batch: usize,
    /// The steps of each race. The first is warm-up, and is not timed.
    #[arg(long, default_value_t = 4, value_parser = clap::value_parser!(u16).range(2..))]
    steps: u16,
    #[command(flatten)]
    binary: Binary,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// A step's arithmetic, as a share of the processor's measured peak
    Peak,
    Sft,
    Dpo,
    Grpo,
    Kto,
    Orpo,
    /// From --model into SmolLM2-135M
    Distill,
    /// New tokens a second for 1 and 16 sequences, beside llama.cpp
    Generation,
    /// The same at Qwen3-1.7B's shape
    #[value(name = "generation-1.7b")]
    LargerGeneration,
    /// SFT at Qwen3.5's widths
    Hybrid,
    /// SFT at Qwen3.5-MoE's widths
    Mixture,
    /// SFT at Gemma 3's widths
    Gemma,
    /// SFT at gpt-oss's widths
    GptOss,
    /// From the command to the first step
    StartUp,
    /// Peak memory with recomputation, beside the peer's
    Memory,
    /// Memory from 1,024 to 10,240 tokens
    Growth,
    /// Memory over 1,000 steps
    Flat,
    /// Qwen2.5-7B's shape on the CPU
    #[value(name = "7b")]
    SevenBillion,
    /// The same on a simulated 8 GiB card, with its launches, copies and waits
    Card,
}

struct Bench<'a> {
    args: &'a Args,
    temper: Program<'a>,
    python: &'a Python,
    processor: &'a Processor,
    /// Each part has an empty one.
    scratch: &'a Path,
    verdict: &'a mut Verdict,
}

pub fn run(args: &Args) -> Result<()> {
    let (binary, python, mut verdict) = (args.binary.build(&[])?, Python::set_up()?, Verdict::default());
    let processor = Processor::detect(args.avx2);
    println!("{}, {} threads", processor.name, std::thread::available_parallelism()?);
    for part in Part::value_variants().iter().filter(|part| args.only.is_empty() || args.only.contains(part))
    {
        let scratch = tempfile::tempdir()?;
        let mut bench = Bench {
            args,
            temper: Program::Temper(&binary),
            python: &python,
            processor: &processor,
            scratch: scratch.path(),
            verdict: &mut verdict,
        };
        match part {
            Part::Peak => bench.share_of_peak(),
            Part::Sft => bench.sft(None),
            Part::Dpo => bench.dpo(),
            Part::Grpo => bench.grpo(),
            Part::Kto => bench.kto(),
            Part::Orpo => bench.orpo(),
            Part::Distill => bench.distill(),
            Part::Generation => bench.generation(),
            Part::LargerGeneration => bench.generation_at_a_larger_shape(),
            Part::Hybrid => bench.sft(Some(Shape::Hybrid)),
            Part::Mixture => bench.sft(Some(Shape::Mixture)),
            Part::Gemma => bench.sft(Some(Shape::Gemma)),
            Part::GptOss => bench.sft(Some(Shape::GptOss)),
            Part::StartUp => bench.start_up(),
            Part::Memory => bench.memory_beside_the_peer(),
            Part::Growth => bench.growth(),
            Part::Flat => bench.flatness(),
            Part::SevenBillion => bench.seven_billion(),
            Part::Card => gpu::counts::report(&binary, &mut verdict),
        }?;
    }
    verdict.finish()
}

impl Bench<'_> {
    /// What every run has.
    fn on_cpu(&self) -> Options {
        self.processor.limit(Options::default()).and("--device cpu --quantization nf4")
    }

    fn model(&self) -> Result<Options> {
        Ok(self.on_cpu().with("--model", self.python.model_folder(&self.args.model)?))
    }

    fn chats(&self, count: usize) -> Result<PathBuf> {
        gsm8k::write_chats(&self.args.data, "train", count, self.scratch)
    }
}
