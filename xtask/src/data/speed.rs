//! The time and memory that preparation takes.

use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::json;

use super::Task;
use crate::process;
use crate::program::Program;

const CHATS: usize = 100_000;
const MANY_CHATS: usize = 1_000_000;
const MIN_RATIO: f64 = 3.0;
/// How much longer a chat may take in the larger dataset.
const MAX_SLOWDOWN: f64 = 1.25;
const MAX_MEGABYTES: f64 = 500.0;

#[derive(Deserialize)]
struct TheirRun {
    seconds: f64,
    processes: usize,
    supervised_tokens: u64,
}

struct OurRun {
    seconds: f64,
    megabytes: f64,
    supervised_tokens: u64,
}

impl Task<'_> {
    pub(super) fn speed(&mut self, gsm8k: &Path) -> Result<()> {
        let chats = write_chats(gsm8k, CHATS, self.scratch)?;
        let ours = self.prepare(&chats)?;
        let mut trl = self.python.script("time_preparation.py");
        trl.arg("--model").arg(self.model).arg("--dataset").arg(&chats);
        let theirs: TheirRun = process::run(&mut trl)?.json()?;
        let (tokens, ratio) = (ours.supervised_tokens, theirs.seconds / ours.seconds);
        self.verdict.check(
            tokens == theirs.supervised_tokens,
            format!("{tokens} supervised tokens, and TRL has {}", theirs.supervised_tokens),
        );
        self.verdict.check(
            ratio >= MIN_RATIO,
            format!(
                "{CHATS} chats: {:.2} s and {:.0} MB; TRL with {} processes {:.1} s, {ratio:.1} times as long",
                ours.seconds, ours.megabytes, theirs.processes, theirs.seconds
            ),
        );

        let many = write_chats(gsm8k, MANY_CHATS, self.scratch)?;
        let (fresh, cached) = (self.prepare(&many)?, self.prepare(&many)?);
        let slowdown = fresh.seconds / MANY_CHATS as f64 / (ours.seconds / CHATS as f64);
        self.verdict.check(
            slowdown <= MAX_SLOWDOWN && fresh.megabytes.max(cached.megabytes) < MAX_MEGABYTES,
            format!(
                "{MANY_CHATS} chats: {:.1} s ({slowdown:.2} times as long a chat) and {:.0} MB; from the cache {:.1} s and {:.0} MB",
                fresh.seconds, fresh.megabytes, cached.seconds, cached.megabytes
            ),
        );
        Ok(())
    }

    /// The whole of `temper data`, from its start to its report.
    fn prepare(&self, chats: &Path) -> Result<OurRun> {
        let start = Instant::now();
        let finished = Program::Temper(self.temper).run("data", &self.options(chats).and("--examples 0"))?;
        let seconds = start.elapsed().as_secs_f64();
        let supervised = finished.stdout.split_whitespace().skip_while(|word| *word != "supervised").nth(1);
        Ok(OurRun {
            seconds,
            megabytes: finished.peak_bytes.context("this system does not report peak memory")? as f64 / 1e6,
            supervised_tokens: supervised
                .context("the report has no supervised count")?
                .replace(',', "")
                .parse()?,
        })
    }
}

/// GSM8K's problems over and over, with every digit drawn anew. temper remembers the tokens of each word, and
/// plain repeats would flatter it.
fn write_chats(gsm8k: &Path, count: usize, folder: &Path) -> Result<PathBuf> {
    #[derive(Deserialize)]
    struct Problem {
        question: String,
        answer: String,
    }
    let text = fs::read_to_string(gsm8k).with_context(|| format!("cannot read {}", gsm8k.display()))?;
    let problems: Vec<Problem> = text.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
    ensure!(!problems.is_empty(), "{} is empty", gsm8k.display());

    let mut state = 1_u64;
    let mut redraw = |text: &str| -> String {
        let mut digit = || {
            // Knuth's MMIX generator.
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            char::from(b'0' + ((state >> 33) % 10) as u8)
        };
        text.chars().map(|c| if c.is_ascii_digit() { digit() } else { c }).collect()
    };
    let path = folder.join(format!("{count}.jsonl"));
    let mut out = BufWriter::new(File::create(&path)?);
    for Problem { question, answer } in problems.iter().cycle().take(count) {
        let turns = json!([{"role": "user", "content": redraw(question)}, {"role": "assistant", "content": redraw(answer)}]);
        writeln!(out, "{}", json!({ "messages": turns }))?;
    }
    out.flush()?;
    Ok(path)
}
