//! Measuring a model on a dataset.

use std::path::Path;

use engine::{Device, Purpose, World};
use serde_json::{Value, json};

use crate::error::AtPath;
use crate::inputs::{ModelSource, Reader};
use crate::methods::score::Scorer;
use crate::methods::{self, HeldOut};
use crate::processes::{self, Task, in_turns};
use crate::{Error, EvalConfig, Evaluation, Event, Events, ModelOptions, Result, Trainer};

/// Bounds the activations of an evaluation on its own, whatever its batch size.
const PASS_TOKENS: usize = 8192;
const WRONG_ROWS: &str = "runs/wrong_rows.jsonl";

/// Measures a model, with or without an adapter, on a dataset. DPO's reference is the bare model.
pub fn evaluate(config: &EvalConfig, mut on_event: impl FnMut(Event)) -> Result<Evaluation> {
    let (mut config, method) = (config.clone(), config.method.implementation());
    config.validate(method.task())?;
    method.validate(&config.objective)?;
    config.parallel.resolve()?;
    processes::require_files(config.dataset.iter(), &config.parallel)?;
    if processes::must_launch(&config.parallel)? {
        return processes::launch(Task::Evaluate(config.into()), None, &mut on_event);
    }
    processes::together((&config.model, &config.parallel), &mut on_event, |world, device, events| {
        evaluate_among(world, device, &config, events)
    })
}

fn evaluate_among(
    world: &'static World,
    device: (Device, String),
    config: &EvalConfig,
    events: Events<'_>,
) -> Result<Evaluation> {
    let (mut method, mut run) = (config.method.implementation(), config.as_run());
    let task = method.task();
    let source = in_turns(world, events, |events| ModelSource::open(&config.model, events))?;

    if let Some(trained) = &source.objective {
        let filled = trained.fill(&run.objective, method.name(), |name| source.given.contains(name), events);
        let refusal =
            |cause| Error::option("adapter", format!("its record is damaged ({cause}); add --inherit false"));
        run.objective = filled.map_err(refusal)?;
        method.validate(&run.objective)?;
    }
    (run.model.model, run.model.quantization) = (Some(source.name.clone()), Some(source.quantization));
    methods::start(&mut *method, &run, events)?;

    let mut options = config.data.clone();
    options.max_length = method.workload(&run).max_prompt_length.unwrap_or(options.max_length);
    let (options, data_seed) = source.inherit((&options, config.data_seed), task, &config.dataset, events)?;
    let reader = Reader { source: &source, options: &options, task, seed: data_seed.unwrap_or(config.seed) };
    let dataset = in_turns(world, events, |events| reader.for_evaluation(&config.dataset, events))?;
    let dataset = if options.skip_invalid { method.usable(&dataset, events)? } else { dataset };
    method.check(&dataset, &source.tokenizer, events)?;

    let batch_size = config.per_device_eval_batch_size;
    let held_out = HeldOut { config: &run, dataset: &dataset, batch_size, pass_tokens: PASS_TOKENS };
    let limits = &run.objective;
    let samples = method.workload(&run).sampling.is_some() || !config.score.is_empty();
    let purpose = Purpose { trains: false, samples };
    let load = |source: ModelSource, options: &ModelOptions, events: Events<'_>| {
        if world.size() > 1 {
            in_turns(world, events, |events| source.weights(events))?;
            let own = json!([dataset.summary().fingerprint, source.fingerprint(events)?]);
            if let Some(rank) = world.gather(own.clone())?.iter().position(|theirs| *theirs != own) {
                return Err(Error::Setting(format!(
                    "process {rank} has other data or weights; give all the same"
                )));
            }
        }
        let mut trainer =
            Trainer::from_source(source, device, &options.spread_by(&config.parallel), purpose, events)?;
        trainer.engine.world = world;
        Ok(world.gather(()).map(|_| trainer)?)
    };
    let Some(mut scorer) = Scorer::read(&config.score, (&reader, &config.dataset), &dataset, limits, events)?
    else {
        let mut trainer = load(source, &config.model, events)?;
        method.load(&mut trainer, &run, events)?;
        return method.evaluate(&trainer, held_out, events);
    };
    let wrong_rows = config.wrong_rows.as_deref().unwrap_or(Path::new(WRONG_ROWS));
    world.is_main().then(|| make_room(wrong_rows)).transpose()?;

    let bare = ModelOptions { adapter: None, ..config.model.clone() };
    let (mut trainer, mut base) = (load(source, &bare, events)?, None);
    if let Some(adapter) = &config.model.adapter {
        base = Some(scorer.run(&trainer, events)?.0);
        trainer.replace_adapter(adapter)?;
    }
    let (scores, wrong) = scorer.run(&trainer, events)?;
    let lines: String = wrong.iter().map(|row| format!("{row}\n")).collect();
    world.is_main().then(|| tensor_file::write_atomically(wrong_rows, lines.as_bytes())).transpose()?;
    events(Event::Notice(format!("wrote {} wrong row(s) to {}", wrong.len(), wrong_rows.display())));
    method.load(&mut trainer, &run, events)?;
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
