//! Measuring a model on a dataset.

use std::path::Path;

use engine::{Device, Purpose};
use serde_json::Value;

use crate::error::AtPath;
use crate::inputs::{ModelSource, Reader};
use crate::methods::score::Scorer;
use crate::methods::{self, HeldOut};
use crate::{Error, EvalConfig, Evaluation, Event, Events, ModelOptions, Result, Trainer};

/// Bounds the activations of an evaluation on its own, whatever its batch size.
const PASS_TOKENS: usize = 8192;
const WRONG_ROWS: &str = "runs/wrong_rows.jsonl";

/// Measures a model, with or without an adapter, on a dataset. DPO's reference is the bare model.
pub fn evaluate(config: &EvalConfig, mut on_event: impl FnMut(Event)) -> Result<Evaluation> {
    let events: Events<'_> = &mut on_event;
    let (mut method, mut run) = (config.method.implementation(), config.as_run());
    let task = method.task();
    config.validate(task)?;
    method.validate(&config.objective)?;
    let device = Device::choose(config.model.device)?;
    let source = ModelSource::open(&config.model, events)?;

    if let Some(trained) = &source.objective {
        let filled = trained.fill(&run.objective, method.name(), |name| source.given.contains(name), events);
        let refusal =
            |cause| Error::option("adapter", format!("its record is damaged ({cause}); add --inherit false"));
        run.objective = filled.map_err(refusal)?;
        method.validate(&run.objective)?;
    }
    methods::start(&mut *method, &run, events)?;

    let mut options = config.data.clone();
    options.max_length = method.workload(&run).max_prompt_length.unwrap_or(options.max_length);
    let (options, data_seed) = source.inherit((&options, config.data_seed), task, &config.dataset, events)?;
    let reader = Reader { source: &source, options: &options, task, seed: data_seed.unwrap_or(config.seed) };
    let dataset = reader.for_evaluation(&config.dataset, events)?;
    let dataset = if options.skip_invalid { method.usable(&dataset, events)? } else { dataset };
    method.check(&dataset, &source.tokenizer, events)?;

    let batch_size = config.per_device_eval_batch_size;
    let held_out = HeldOut { config: &run, dataset: &dataset, batch_size, pass_tokens: PASS_TOKENS };
    let limits = &run.objective.sampling;
    let samples = method.workload(&run).sampling.is_some() || !config.score.is_empty();
    let purpose = Purpose { trains: false, samples };
    let Some(mut scorer) = Scorer::read(&config.score, (&reader, &config.dataset), &dataset, limits, events)?
    else {
        let trainer = Trainer::from_source(source, device, &config.model, purpose, events)?;
        return method.evaluate(&trainer, held_out, events);
    };
    let wrong_rows = config.wrong_rows.as_deref().unwrap_or(Path::new(WRONG_ROWS));
    make_room(wrong_rows)?;

    let bare = ModelOptions { adapter: None, ..config.model.clone() };
    let (mut trainer, mut base) = (Trainer::from_source(source, device, &bare, purpose, events)?, None);
    if let Some(adapter) = &config.model.adapter {
        base = Some(scorer.run(&trainer, events)?.0);
        trainer.replace_adapter(adapter)?;
    }
    let (scores, wrong) = scorer.run(&trainer, events)?;
    let lines: String = wrong.iter().map(|row| format!("{row}\n")).collect();
    tensor_file::write_atomically(wrong_rows, lines.as_bytes())?;
    events(Event::Notice(format!("wrote {} wrong row(s) to {}", wrong.len(), wrong_rows.display())));
    Ok(method.evaluate(&trainer, held_out, events)?.with_scores(scores, base))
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
