//! `cargo xtask journey`: from a CSV, through training and every export, to answers in the real readers.

mod tasks;

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use clap::ValueEnum;
use serde::Deserialize;
use serde_json::{Value, json};

use crate::llama_server::{SLOTS, Server};
use crate::program::{Options, Program};
use crate::python::Python;
use crate::verdict::Verdict;
use crate::workspace::Binary;
use crate::{conda, process};
use tasks::{Row, Task, csv};

const BASE_MODEL: &str = "HuggingFaceTB/SmolLM2-135M";
const LEAST_STOPPED: f64 = 0.95;
/// Of the adapter's score.
const LEAST_KEPT: f64 = 0.9;
/// A share of a lower score than this would prove little.
const LEAST_SCORE: f64 = 0.5;

#[derive(clap::Args)]
pub struct Args {
    /// Runs only these cases.
    #[arg(long, value_enum, num_args = 1..)]
    only: Vec<Case>,
    /// The rows to train on [default: 960 tickets, and 320 orders].
    #[arg(long)]
    rows: Option<usize>,
    /// The rows to score.
    #[arg(long, default_value_t = 40)]
    held_out: usize,
    /// The folder that holds `llama-server` [default: conda-forge's, which is installed if need be].
    #[arg(long, value_name = "DIR")]
    llama_cpp: Option<PathBuf>,
    /// Keeps the data and the runs in this folder, where a later journey finds them done.
    #[arg(long, value_name = "DIR")]
    output_dir: Option<PathBuf>,
    #[command(flatten)]
    binary: Binary,
}

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
enum Case {
    BaseTickets,
    InstructTickets,
    BaseExtraction,
    InstructExtraction,
}

impl Case {
    fn parts(self) -> (&'static str, Task) {
        match self {
            Self::BaseTickets => (BASE_MODEL, Task::Tickets),
            Self::InstructTickets => (crate::MODEL, Task::Tickets),
            Self::BaseExtraction => (BASE_MODEL, Task::Extraction),
            Self::InstructExtraction => (crate::MODEL, Task::Extraction),
        }
    }
}

#[derive(Deserialize)]
struct Answer {
    text: String,
    stopped: bool,
}

/// The shares of answers that are right, and that stop.
fn marks(answers: &[Answer], rows: &[Row]) -> Result<[f64; 2]> {
    ensure!(answers.len() == rows.len(), "{} answers to {} prompts", answers.len(), rows.len());
    let right = answers.iter().zip(rows).filter(|(answer, [_, wanted])| answer.text.trim() == wanted).count();
    let stopped = answers.iter().filter(|answer| answer.stopped).count();
    Ok([right, stopped].map(|count| count as f64 / rows.len() as f64))
}

/// The same from `temper eval --score exact --json`, or from a run's own evaluation.
fn own_marks(evaluation: &Value) -> Result<[f64; 2]> {
    let found = evaluation["scores"]["exact"].as_f64().zip(evaluation["stopped"].as_f64());
    Ok(found.with_context(|| format!("no score in {evaluation}"))?.into())
}

struct Journey<'a> {
    temper: Program<'a>,
    python: Python,
    llama_cpp: PathBuf,
}

pub fn run(args: &Args) -> Result<()> {
    ensure!(
        args.rows.unwrap_or(1000) + args.held_out <= Task::MOST_ROWS,
        "there are {} rows in all",
        Task::MOST_ROWS
    );
    let (binary, scratch) = (args.binary.build(&[])?, tempfile::tempdir()?);
    let llama_cpp = args.llama_cpp.clone().map_or_else(conda::llama_cpp, Ok)?;
    let journey = Journey { temper: Program::Temper(&binary), python: Python::set_up()?, llama_cpp };
    let cases = if args.only.is_empty() { Case::value_variants() } else { &args.only };
    let travel = |case: &Case| {
        let name = case.to_possible_value().expect("each has a name").get_name().to_owned();
        let folder = std::path::absolute(args.output_dir.as_deref().unwrap_or(scratch.path()).join(&name))?;
        let (_, task) = case.parts();
        journey
            .travel(*case, task.rows(args.rows.unwrap_or(task.usual_rows()), args.held_out), &folder)
            .context(name)
    };
    cases.iter().map(travel).sum::<Result<Verdict>>()?.finish()
}

impl Journey<'_> {
    fn travel(&self, case: Case, [training, held_out]: [Vec<Row>; 2], folder: &Path) -> Result<Verdict> {
        let ((model, task), mut verdict) = (case.parts(), Verdict::default());
        let ([train, test, run], exports) =
            (["train.csv", "test.csv", "run"].map(|name| folder.join(name)), tempfile::tempdir()?);
        fs::create_dir_all(folder)?;
        fs::write(&train, csv(&training)).and_then(|()| fs::write(&test, csv(&held_out)))?;
        let (model, tokens) = (self.python.model_folder(model)?, task.answer_tokens());

        // Nothing here changes what is learnt. The limit only cuts short the answers of the untrained model.
        let scoring = Options::default().and(&format!(
            "--columns question=text,answer=label --score exact --max-completion-length {tokens}"
        ));
        let options = scoring.with("--model", &model).with("--dataset", &train).with("--eval-dataset", &test);
        self.temper.run("train", &options.with("--output-dir", &run).and("--sample-answers 0"))?;
        let report: Value = serde_json::from_slice(&fs::read(run.join("run_metrics.json"))?)?;
        let ([score, stopped], [before, _]) =
            (own_marks(&report["evaluation"])?, own_marks(&report["evaluation"]["base"])?);
        verdict.check(
            score >= LEAST_SCORE && stopped >= LEAST_STOPPED,
            format!("{case:?}, the adapter in temper: {score:.3} right, from {before:.3}; {stopped:.3} stop"),
        );

        let adapter = run.join("adapter");
        let export = |name: &str, format: &str| {
            let options = Options::default()
                .with("--adapter", &adapter)
                .with("--output-dir", exports.path().join(name));
            let made = self.temper.run("export", &options.and("--json --format").and(format))?;
            let (seconds, made) = (made.seconds, made.json::<Value>()?);
            println!("      {name} in {seconds:.0} s: base {}, {}", made["base"], made["fidelity"]);
            Result::<_>::Ok((exports.path().join(name), made))
        };
        let mut check = |reader: &str, [own, stopped]: [f64; 2], least_kept: f64| {
            verdict.check(
                own >= least_kept * score - 1e-9 && stopped >= LEAST_STOPPED,
                format!("{case:?}, {reader}: {own:.3} right; {stopped:.3} stop"),
            );
        };

        let (merged, nf4) = (export("merged", "merged")?.0, export("nf4", "nf4")?.0);
        let again = scoring
            .with("--model", &merged)
            .with("--dataset", &test)
            .with("--wrong-rows", folder.join("wrong.jsonl"));
        check(
            "merged, in temper",
            own_marks(&self.temper.run("eval", &again.and("--json"))?.json()?)?,
            LEAST_KEPT,
        );
        let readers = ["the adapter in PEFT", "merged, in transformers", "NF4, in transformers"];
        for (reader, answers) in
            readers.into_iter().zip(self.in_python([&adapter, &merged, &nf4], &held_out, tokens, folder)?)
        {
            check(reader, marks(&answers, &held_out)?, LEAST_KEPT);
        }

        let first_file =
            |made: Value| made["files"][0].as_str().map(PathBuf::from).context("no file was made");
        for kind in ["Q8_0", "Q4_K_M"] {
            let gguf = first_file(export(kind, &format!("gguf --gguf-type {kind}"))?.1)?;
            let answers = self.in_llama_cpp(&["--model".as_ref(), &gguf], &held_out, tokens, folder)?;
            check(&format!("{kind}, in llama-server"), marks(&answers, &held_out)?, LEAST_KEPT);
        }
        if case == Case::BaseTickets {
            // Over the original weights the adapter is another model, so only its stopping is judged.
            let lora = first_file(export("lora", "gguf --adapter-only")?.1)?;
            let base =
                Options::default().with("--model", &model).with("--output-dir", exports.path().join("base"));
            let base = first_file(
                self.temper.run("export", &base.and("--json --format gguf --gguf-type q8_0"))?.json()?,
            )?;
            let options = ["--model".as_ref(), &*base, "--lora".as_ref(), &lora];
            let answers = self.in_llama_cpp(&options, &held_out, tokens, folder)?;
            check("the adapter over the base's Q8_0, in llama-server", marks(&answers, &held_out)?, 0.0);
        }
        Ok(verdict)
    }

    fn in_python(
        &self,
        models: [&Path; 3],
        rows: &[Row],
        tokens: usize,
        folder: &Path,
    ) -> Result<Vec<Vec<Answer>>> {
        let prompts = folder.join("prompts.json");
        fs::write(&prompts, json!(rows.iter().map(|[text, _]| text).collect::<Vec<_>>()).to_string())?;
        let mut script = self.python.script("answer.py");
        process::run(script.arg(prompts).arg(tokens.to_string()).args(models))?.json()
    }

    fn in_llama_cpp(
        &self,
        options: &[&Path],
        rows: &[Row],
        tokens: usize,
        folder: &Path,
    ) -> Result<Vec<Answer>> {
        let server = &Server::start(Some(&self.llama_cpp), options, &folder.join("server.log"))?;
        let ask = |[text, _]: &Row| {
            let chat = json!({"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": tokens});
            let choice = &server.request("POST /v1/chat/completions", &chat.to_string())?["choices"][0];
            let text = choice["message"]["content"].as_str().context("a reply has no text")?.into();
            Ok(Answer { text, stopped: choice["finish_reason"] == "stop" })
        };
        std::thread::scope(|scope| {
            let share = |rows| scope.spawn(move || <[Row]>::iter(rows).map(ask).collect::<Vec<Result<_>>>());
            let threads: Vec<_> = rows.chunks(rows.len().div_ceil(SLOTS)).map(share).collect();
            threads.into_iter().flat_map(|thread| thread.join().expect("asking does not panic")).collect()
        })
    }
}
