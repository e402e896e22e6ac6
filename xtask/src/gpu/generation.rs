//! What each new token asks of a card, and whether replayed launches give the same text.

use anyhow::Result;

use super::rig::{Rig, fixture};
use super::shapes;
use super::tally::Tally;
use crate::program::Options;
use crate::verdict::Verdict;

/// Two runs differ by this many tokens, after the first `WARM` have compiled and been recorded.
const TOKENS: u64 = 2;
const WARM: u64 = 4;
const MOST_READ: f64 = 1.3;
const MOST_DOWNLOADED: f64 = 1024.0;

/// Only kernels that run can say what they read. One of Qwen3-1.7B's 28 layers, with as small a share of its
/// vocabulary, keeps its proportions.
const VOCABULARY: u32 = 5424;
/// That layer's 50 million weights in NF4, with a byte for each block of 64, and the head in bf16.
const WEIGHT_BYTES: f64 =
    2048.0 * ((2.0 * 2048.0 + 2.0 * 1024.0 + 3.0 * 6144.0) * (0.5 + 1.0 / 64.0) + 2.0 * VOCABULARY as f64);

const PROMPT: u64 = 4;
/// The keys and values of one sequence in that layer, averaged over the counted tokens.
const CACHE_BYTES: f64 = 4096.0 * ((PROMPT + WARM) as f64 + (TOKENS - 1) as f64 / 2.0);

type Count = fn(&Tally) -> u64;

/// Gives what reads a count for each new token of `sequences`, which have an adapter as in GRPO.
fn each_token(rig: &Rig<'_>, card: &Options, sequences: usize) -> Result<impl Fn(Count) -> f64 + use<>> {
    let options =
        card.and(&format!("--generate {sequences} --lora-r 16 --max-prompt-length {PROMPT} --max-steps 1"));
    let [short, long] = [WARM, WARM + TOKENS].map(|tokens| {
        let options = options.with("--max-completion-length", tokens.to_string());
        rig.count(&options, |options| rig.temper.run("bench", options))
    });
    let ((_, short), (_, long)) = (short?, long?);
    Ok(move |count: Count| (count(&long) as f64 - count(&short) as f64) / TOKENS as f64)
}

pub fn counts(rig: &Rig<'_>, verdict: &mut Verdict) -> Result<()> {
    let mut shape = shapes::qwen3_1_7b();
    let whole = rig.idle_card(86, 8192).with("--model", rig.config(&shape)?);
    (shape["num_hidden_layers"], shape["vocab_size"]) = (1.into(), VOCABULARY.into());
    let part = rig.unchecked_card(86).with("--model", rig.config(&shape)?);
    for sequences in [1, 64] {
        let (name, each) =
            (format!("Qwen3-1.7B, a batch of {sequences}"), each_token(rig, &whole, sequences)?);
        let (kernels, replays, downloaded) =
            (each(Tally::kernels), each(|it| it.replays), each(|it| it.downloaded_bytes));
        verdict.check(
            replays == 1.0 && downloaded < MOST_DOWNLOADED,
            format!(
                "{name}: a token has {kernels} kernels, {replays} graph launch, and {downloaded} bytes copied to the \
                 host, limit {MOST_DOWNLOADED}"
            ),
        );
        let read = each_token(rig, &part, sequences)?(|it| it.read_bytes)
            / (WEIGHT_BYTES + sequences as f64 * CACHE_BYTES);
        verdict.check(
            (1.0..=MOST_READ).contains(&read),
            format!("{name}: in one layer, a token reads {read:.2} times its weights, head and cache, limit {MOST_READ}"),
        );
    }
    Ok(())
}

pub fn replay(rig: &Rig<'_>, verdict: &mut Verdict) -> Result<()> {
    let card = rig.unchecked_card(86);
    let cards = [card.clone(), card.env("TEMPER_GPU_DISABLE", "autotune,cubin,self-check,replay")];
    // In NF4 the fixture's experts are too narrow for the grouped product, so the host takes part and nothing may replay.
    for (model, quantization, temperature, can_replay) in [
        ("qwen3", "nf4", "0", true),
        ("qwen3", "nf4", "1", true),
        ("qwen3_moe", "none", "1", true),
        ("qwen3_moe", "nf4", "1", false),
    ] {
        let ask = Options::default()
            .with("--model", fixture(model))
            .with("--adapter", fixture(model).join("adapter"));
        let ask = ask.with("--prompts", fixture("prompts.jsonl")).with("--temperature", temperature);
        let ask = ask.with("--quantization", quantization).and("--max-new-tokens 16");
        let [replayed, launched] = cards
            .each_ref()
            .map(|card| rig.count(&card.then(&ask), |options| rig.temper.run("generate", options)));
        let ((found, with), (expected, without)) = (replayed?, launched?);
        verdict.check(
            found.stdout == expected.stdout
                && !found.stdout.is_empty()
                && (with.replays > 0) == can_replay
                && without.replays == 0,
            format!(
                "{model} ({quantization}) at temperature {temperature}: {} replays leave the text as it is without them",
                with.replays
            ),
        );
    }
    Ok(())
}
