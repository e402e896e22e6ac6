//! `cargo xtask bench`: QLoRA on the CPU, against the Python stack at its fastest.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};

use crate::families::Shape;
use crate::gsm8k;
use crate::program::{Options, Program, Step, Training};
use crate::python::Python;
use crate::verdict::Verdict;
use crate::workspace::Binary;

const EXAMPLES_PER_STEP: usize = 8;
/// The two programs round to bf16 in different places, and the peer keeps even its adapter in bf16.
const LOSS_LIMIT: f64 = 2e-2;

#[derive(clap::Args)]
pub struct Args {
    /// The folder that holds datasets/gsm8k_train.jsonl.
    data: PathBuf,
    /// A folder or a Hub name. The model needs a chat template.
    #[arg(long, default_value = crate::MODEL)]
    model: String,
    /// Takes only the tokenizer from the model, and random weights of this shape.
    #[arg(long, value_enum)]
    shape: Option<Shape>,
    /// The examples in one of the peer's passes: 1, 2, 4 or 8. One at a time spares it its padding.
    #[arg(long, default_value_t = 1)]
    peer_batch: usize,
    /// Steps of 8 examples. The first is warm-up, and is not timed.
    #[arg(long, default_value_t = 6, value_parser = clap::value_parser!(u16).range(2..))]
    steps: u16,
    /// Fails unless temper is at least this many times as fast.
    #[arg(long, default_value_t = 1.5)]
    min_ratio: f64,
    #[command(flatten)]
    binary: Binary,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(
        EXAMPLES_PER_STEP.is_multiple_of(args.peer_batch),
        "--peer-batch must divide {EXAMPLES_PER_STEP}"
    );
    let steps = usize::from(args.steps);
    let scratch = tempfile::tempdir()?;
    let dataset = gsm8k::write_chats(&args.data, "train", steps * EXAMPLES_PER_STEP, scratch.path())?;
    let temper = args.binary.build(&[])?;
    let python = Python::set_up()?;
    let (temper, peer) = (Program::Temper(&temper), Program::Peer(&python));
    let processor = Processor::detect();
    let peer_dtype = if processor.has_bf16 { "bf16" } else { "f32" };

    // From one starting adapter, every step's loss can be compared, and not only the first.
    let start = scratch.path().join("start");
    let (mut model, mut name) = (python.model_folder(&args.model)?, args.model.clone());
    if let Some(shape) = args.shape {
        shape.save(&python, &model, &scratch.path().join("model"))?;
        (model, name) = (scratch.path().join("model"), format!("{shape:?} shape"));
    }
    let inputs = Options::default().with("--model", model).with("--dataset", dataset);
    peer.run(
        "init",
        &inputs.and("--quantization none --lora-r 16 --lora-alpha 32").with("--output-dir", &start),
    )?;
    let shared = inputs.with("--adapter", start.join("adapter")).and(&format!(
        "--device cpu --quantization nf4 --gradient-checkpointing false --shuffle false
         --learning-rate 2e-4 --lr-scheduler-type constant --max-steps {steps} --logging-steps 1"
    ));
    let ours = shared.and(&format!("--dtype bf16 --per-device-train-batch-size {EXAMPLES_PER_STEP}"));
    let (batch, passes) = (args.peer_batch, EXAMPLES_PER_STEP / args.peer_batch);
    let theirs = shared.and(&format!(
        "--dtype {peer_dtype} --tuned true
         --per-device-train-batch-size {batch} --gradient-accumulation-steps {passes}"
    ));
    let ours = temper.train(&ours, &scratch.path().join("temper"), steps)?;
    let theirs = peer.train(&theirs, &scratch.path().join("peer"), steps)?;

    println!("{name} in NF4, rank 16, {EXAMPLES_PER_STEP} GSM8K chats a step, no recomputation");
    println!("{}, {} threads", processor.name, std::thread::available_parallelism()?);
    compare_losses(&ours.steps, &theirs.steps)
        .context("the runs did not do the same work, so no speed is given")?;

    println!("\n{:<20}{:>10}{:>12}", format!("steps 2 to {steps}"), "tokens/s", "peak MiB");
    print_speed("temper, bf16", &ours);
    print_speed(&format!("tuned peer, {peer_dtype}"), &theirs);
    let ratio = tokens_per_second(&ours.steps) / tokens_per_second(&theirs.steps);
    let mut verdict = Verdict::default();
    verdict.check(
        ratio.is_finite() && ratio >= args.min_ratio,
        format!("temper is {ratio:.2} times as fast; the least allowed is {}", args.min_ratio),
    );
    verdict.finish()
}

fn compare_losses(ours: &[Step], theirs: &[Step]) -> Result<()> {
    println!("\n{:>4}{:>10}{:>14}{:>12}", "step", "tokens", "temper's loss", "peer's loss");
    for (our, their) in ours.iter().zip(theirs) {
        println!("{:>4}{:>10}{:>14.4}{:>12.4}", our.step, our.num_tokens, our.loss, their.loss);
    }
    let pairs = |field: fn(&Step) -> f64| ours.iter().map(field).zip(theirs.iter().map(field));
    let mut verdict = Verdict::default();
    verdict.close("tokens", pairs(|step| step.num_tokens), 0.0);
    verdict.close("loss", pairs(|step| step.loss), LOSS_LIMIT);
    verdict.finish()
}

fn print_speed(name: &str, run: &Training) {
    let peak = run.peak_bytes.map_or_else(|| "unknown".to_owned(), |bytes| (bytes >> 20).to_string());
    println!("{name:<20}{:>10.1}{peak:>12}", tokens_per_second(&run.steps));
}

/// Over all steps but the first.
fn tokens_per_second(steps: &[Step]) -> f64 {
    let [first, .., last] = steps else { return f64::NAN };
    (last.num_tokens - first.num_tokens) / (last.elapsed_s - first.elapsed_s)
}

pub struct Processor {
    pub name: String,
    pub has_bf16: bool,
}

impl Processor {
    pub fn detect() -> Self {
        Self::parse(&fs::read_to_string("/proc/cpuinfo").unwrap_or_default())
    }

    fn parse(cpuinfo: &str) -> Self {
        let field = |name: &str| {
            let mut fields = cpuinfo.lines().filter_map(|line| line.split_once(':'));
            fields.find(|(key, _)| key.trim() == name).map(|(_, value)| value.trim())
        };
        let flags = field("flags").or(field("Features")).unwrap_or_default();
        let notable = ["avx2", "avx512f", "avx512_bf16", "amx_bf16", "asimd", "bf16"];
        let notable: Vec<_> = flags.split_whitespace().filter(|flag| notable.contains(flag)).collect();
        Self {
            name: format!(
                "{} [{}]",
                field("model name").unwrap_or(std::env::consts::ARCH),
                notable.join(" ")
            ),
            has_bf16: notable.iter().any(|flag| flag.ends_with("bf16")),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_first_step_is_not_timed() {
        let step = |num_tokens, elapsed_s| Step { num_tokens, elapsed_s, ..Step::default() };
        assert_eq!(tokens_per_second(&[step(100.0, 60.0), step(300.0, 61.0), step(700.0, 62.0)]), 300.0);
    }

    #[test]
    fn the_peer_gets_bf16_only_where_the_processor_has_it() {
        let processor =
            Processor::parse("model\t: 1\nmodel name\t: Some CPU\nflags\t: fpu avx2 avx512_bf16\n");
        assert_eq!((processor.name.as_str(), processor.has_bf16), ("Some CPU [avx2 avx512_bf16]", true));
        assert!(!Processor::parse("flags\t: fpu avx2 avx512f\n").has_bf16);
    }
}
