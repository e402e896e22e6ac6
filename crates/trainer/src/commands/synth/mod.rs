//! Making the training data.

mod local;
mod request;

use std::path::Path;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use synth::{Address, Endpoint, Teacher};

pub use synth::Report as SynthReport;

use crate::config::changed_options;
use crate::inputs::{ModelSource, Reader};
use crate::{Error, Event, Events, ModelOptions, Phase, Result, SynthConfig, TeacherOptions, TrainConfig};
use local::LocalTeacher;

/// Has a teacher write records for a task, until the file holds as many as `config` asks for.
/// A second call goes on where the first ended, and a file that is whole needs no teacher.
///
/// ```no_run
/// use trainer::{SynthConfig, TrainConfig};
///
/// let config = SynthConfig::new("Answer questions about bicycle repair", 200, "bicycles.jsonl")
///     .with_endpoint("http://127.0.0.1:8080/v1")
///     .with_teacher("qwen3-32b");
/// let made = trainer::synthesize(&config, |event| eprintln!("{event}"))?;
/// trainer::train(&TrainConfig::sft("Qwen/Qwen3-1.7B", made.path), |event| eprintln!("{event}"))?;
/// # Ok::<(), trainer::Error>(())
/// ```
pub fn synthesize(config: &SynthConfig, mut on_event: impl FnMut(Event)) -> Result<SynthReport> {
    make(config, None, None, &mut on_event)
}

/// The `student`'s model and other data are checked before anything is paid for.
fn make(
    config: &SynthConfig,
    student: Option<&TrainConfig>,
    stop: Option<&AtomicBool>,
    events: Events<'_>,
) -> Result<SynthReport> {
    config.validate()?;
    let (options, path) = (config.options(), config.path());
    let mut report = synth::inspect(&options, &path, |event| forward(event, config, events))?;
    if report.records < options.num_records {
        student.map(|student| rehearse(student, &path)).transpose()?;
        let mut teacher = teacher(config, events)?;
        report =
            synth::generate(&options, &path, &mut *teacher, stop, |event| forward(event, config, events))?;
    }
    events(Event::Notice(report.to_string()));
    Ok(report)
}

fn rehearse(student: &TrainConfig, records: &Path) -> Result<()> {
    let (source, silence) = (ModelSource::open(&student.model, &mut |_| {})?, &mut |_| {});
    let others: Vec<_> = student.dataset.iter().filter(|path| *path != records).cloned().collect();
    let mut inherited = TrainConfig { dataset: others.clone(), ..student.clone() };
    source.inherit_for_training(&mut inherited, student.method.task(), silence)?;
    // The rows that are there may be too few to split.
    let mut options = inherited.data;
    options.eval_split = None;
    let reader = Reader { source: &source, options: &options, task: student.method.task(), seed: 0 };
    if !others.is_empty() {
        reader.for_training(&others, &[], silence)?;
    }
    if !student.eval_dataset.is_empty() {
        // The subset and the split are those of `--dataset`.
        let mut options = options.clone();
        (options.dataset_config, options.dataset_train_split) = (None, None);
        Reader { options: &options, ..reader }.for_evaluation(&student.eval_dataset, silence)?;
    }
    Ok(())
}

fn forward(event: synth::Event, config: &SynthConfig, events: Events<'_>) {
    match event {
        synth::Event::Records(done) => events(Event::Progress {
            phase: Phase::Synthesizing,
            done: done as u64,
            total: config.num_records as u64,
        }),
        synth::Event::Warning(text) => events(Event::Warning(text)),
        synth::Event::Notice(text) => events(Event::Notice(text)),
        _ => {}
    }
}

fn teacher(config: &SynthConfig, events: Events<'_>) -> Result<Box<dyn Teacher>> {
    let TeacherOptions { teacher_url, judge_model, .. } = &config.teacher;
    for option in config.idle_options() {
        let with = if teacher_url.is_some() { "with" } else { "without" };
        events(Event::Warning(format!("--{option} has no effect {with} --teacher-url")));
    }
    let model = config.teacher_model.clone().or(config.model.model.clone());
    if let Some(address) = teacher_url {
        let mut endpoint = endpoint(address, &config.teacher, events)?;
        endpoint = model.into_iter().fold(endpoint, Endpoint::with_model);
        return Ok(Box::new(judge_model.iter().fold(endpoint, Endpoint::with_judge)));
    }
    if model.is_none() && config.model.adapter.is_none() {
        let cause = "a teacher is needed; give the base URL of an OpenAI-compatible API, \
                     or a folder or Hub name as --teacher-model for temper to run";
        return Err(Error::option("teacher-url", cause));
    }
    events(Event::Notice("teacher: run here, since there is no --teacher-url".into()));
    let options = ModelOptions { model, ..config.model.clone() };
    Ok(Box::new(LocalTeacher::load(&options, judge_model.as_deref(), events)?))
}

fn endpoint(address: &Address, options: &TeacherOptions, events: Events<'_>) -> Result<Endpoint> {
    let endpoint = Endpoint::new(address, Duration::from_secs_f64(options.teacher_timeout))?;
    events(Event::Notice(format!("teacher: {address}")));
    let endpoint = endpoint.with_key_from(options.teacher_key_env.as_deref())?;
    if endpoint.exposes_key() {
        events(Event::Warning("the API key is sent unencrypted; use https if the server has it".into()));
    }
    Ok(endpoint)
}

/// `config` with its data made, if it asks for that.
pub(crate) fn supply(
    config: &TrainConfig,
    stop: Option<&AtomicBool>,
    events: Events<'_>,
) -> Result<TrainConfig> {
    let Some(request) = config.synthetic.request(config) else {
        for option in changed_options(&config.synthetic) {
            events(Event::Warning(format!("--{option} has no effect without --use-agentic")));
        }
        return Ok(config.clone());
    };
    make(&request, Some(config), stop, events)?;
    // So that the run's budget counts what a local teacher had.
    platform::memory::return_freed_memory();
    Ok(with_records(config, &request))
}

/// `config` with its data if that is made already. A plan calls no teacher.
pub(crate) fn foresee(config: &TrainConfig, events: Events<'_>) -> Result<TrainConfig> {
    let Some(request) = config.synthetic.request(config) else { return Ok(config.clone()) };
    request.validate()?;
    let found =
        synth::inspect(&request.options(), &request.path(), |event| forward(event, &request, events))?;
    if found.records >= request.num_records {
        return Ok(with_records(config, &request));
    }
    let missing = request.num_records - found.records;
    events(Event::Notice(format!(
        "{missing} synthetic records are yet to be made, so the plan is without them"
    )));
    Ok(config.clone())
}

/// The system turn of the records that `config` makes, if that is the one that it trains with.
pub(crate) fn system_prompt(config: &TrainConfig) -> Option<String> {
    let own = config.synthetic.request(config).and_then(|request| request.options().system_prompt());
    own.map(String::from).filter(|_| config.dataset.len() <= 1 || config.data.system_prompt.is_none())
}

fn with_records(config: &TrainConfig, request: &SynthConfig) -> TrainConfig {
    let (mut config, path) = (config.clone(), request.path());
    // A run's own `training_config.json` names the file already.
    if !config.dataset.contains(&path) {
        config.dataset.push(path);
    }
    // The run stays the same one when another has added to the file.
    if config.dataset.len() == 1 {
        config.data.train_limit =
            Some(request.num_records.min(config.data.train_limit.unwrap_or(usize::MAX)));
    }
    config
}
