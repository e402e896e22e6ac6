//! How well a model does on held-out data.

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;

use chat_data::{Dataset, SpecialTokens};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::data::Reader;
use crate::device::Device;
use crate::error::AtPath;
use crate::event::{Events, grouped};
use crate::methods::{self, HeldOut};
use crate::score::{self, Scorer};
use crate::source::Source;
use crate::{Error, EvalConfig, Event, ModelOptions, Result, Scores, Trainer};

/// Bounds the activations of an evaluation on its own, whatever its batch size.
const PASS_TOKENS: usize = 8192;
const WRONG_ROWS: &str = "runs/wrong_rows.jsonl";

/// How well a model does on a dataset.
#[derive(Debug, Clone, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Evaluation {
    /// SFT's mean over all supervised tokens, DPO's mean over pairs, or minus GRPO's mean reward.
    pub loss: f64,
    /// The supervised or sampled tokens.
    pub num_tokens: u64,
    /// The examples.
    pub num_examples: u64,
    /// The mean of each reward that `--score` names, over greedy answers.
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub scores: BTreeMap<String, f64>,
    /// The share of those answers that ended by themselves.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stopped: Option<f64>,
    /// The same for the model without its adapter.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub base: Option<Scores>,
    /// The method's own metrics, such as `perplexity`, `rewards/accuracies` or `reward`.
    #[serde(flatten)]
    pub metrics: BTreeMap<String, f64>,
}

impl Evaluation {
    pub(crate) fn new(
        loss: f64,
        tokens: usize,
        dataset: &Dataset,
        mut metrics: BTreeMap<String, f64>,
    ) -> Self {
        // JSON has no infinity, and a perplexity can reach it.
        metrics.values_mut().for_each(|value| *value = value.clamp(f64::MIN, f64::MAX));
        let (num_tokens, num_examples) = (tokens as u64, dataset.len() as u64);
        Self { loss, num_tokens, num_examples, scores: BTreeMap::new(), stopped: None, base: None, metrics }
    }

    pub(crate) fn with_scores(self, own: Scores, base: Option<Scores>) -> Self {
        Self { scores: own.scores, stopped: Some(own.stopped), base, ..self }
    }

    pub(crate) fn own_scores(&self) -> Option<Scores> {
        self.stopped.map(|stopped| Scores { scores: self.scores.clone(), stopped })
    }

    /// The loss, a metric or a score, by name.
    pub fn get(&self, name: &str) -> Option<f64> {
        match name {
            "loss" => Some(self.loss),
            "stopped" => self.stopped,
            _ => self.metrics.get(name).or(self.scores.get(name)).copied(),
        }
    }
}

impl fmt::Display for Evaluation {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "loss {:.4}", self.loss)?;
        self.metrics.iter().try_for_each(|(name, value)| write!(formatter, ", {name} {value:.4}"))?;
        write!(
            formatter,
            " ({} tokens of {} examples)",
            grouped(self.num_tokens),
            grouped(self.num_examples)
        )?;
        self.own_scores().iter().try_for_each(|own| write!(formatter, "\nscore: {own}"))?;
        self.base.iter().try_for_each(|base| write!(formatter, "\nwithout the adapter: {base}"))
    }
}

/// Measures a model, with or without an adapter, on a dataset. DPO's reference is the bare model.
pub fn evaluate(config: &EvalConfig, mut on_event: impl FnMut(Event)) -> Result<Evaluation> {
    let events: Events<'_> = &mut on_event;
    config.validate()?;
    let batch_size = config.per_device_eval_batch_size;
    let objective = score::method_options(config.method, &config.objective, &config.score);
    let mut learner =
        methods::learner(config.method, &objective, Vec::new(), (config.seed, batch_size), events)?;
    let device = Device::choose(config.model.device)?;
    let source = Source::open(&config.model, events)?;
    let options = methods::data_options(config.method, &config.objective, &config.data);
    let (options, data_seed) =
        source.inherit((&options, config.data_seed), config.method.task(), &config.dataset, events)?;
    let reader = Reader {
        source: &source,
        options: &options,
        task: config.method.task(),
        seed: data_seed.unwrap_or(config.seed),
    };
    let dataset = reader.for_evaluation(&config.dataset, events)?;
    let dataset = if options.skip_invalid { learner.usable(&dataset, events)? } else { dataset };
    learner.check(&dataset, &|tokens| Ok(source.tokenizer.decode(tokens, SpecialTokens::Keep)?), events)?;
    let held_out = HeldOut { dataset: &dataset, batch_size, pass_tokens: PASS_TOKENS };
    let limits = &config.objective.sampling;
    let Some(mut scorer) = Scorer::read(&config.score, (&reader, &config.dataset), &dataset, limits, events)?
    else {
        let trainer = Trainer::from_source(source, device, &config.model, events)?;
        return learner.evaluate(&trainer, held_out, events);
    };
    let wrong_rows = config.wrong_rows.as_deref().unwrap_or(Path::new(WRONG_ROWS));
    make_room(wrong_rows)?;

    let bare = ModelOptions { adapter: None, ..config.model.clone() };
    let (mut trainer, mut base) = (Trainer::from_source(source, device, &bare, events)?, None);
    if let Some(adapter) = &config.model.adapter {
        base = Some(scorer.run(&trainer, events)?.0);
        trainer.replace_adapter(adapter)?;
    }
    let (scores, wrong) = scorer.run(&trainer, events)?;
    let lines: String = wrong.iter().map(|row| format!("{row}\n")).collect();
    tensor_file::write_atomically(wrong_rows, lines.as_bytes())?;
    events(Event::Notice(format!("wrote {} wrong row(s) to {}", wrong.len(), wrong_rows.display())));
    Ok(learner.evaluate(&trainer, held_out, events)?.with_scores(scores, base))
}

/// A list of wrong rows replaces only an earlier one.
fn make_room(list: &Path) -> Result<()> {
    if !list.exists() {
        return list.parent().map_or(Ok(()), |folder| std::fs::create_dir_all(folder).at(folder));
    }
    let file = std::io::BufReader::new(std::fs::File::open(list).at(list)?);
    let is_wrong_row =
        |row: Value| row["scores"].is_object() && row["row"].is_string() && row["step"].is_null();
    if serde_json::Deserializer::from_reader(file).into_iter().all(|row| row.is_ok_and(is_wrong_row)) {
        return Ok(());
    }
    Err(Error::option("wrong-rows", format!("{} is some other file; name a new one", list.display())))
}
