//! A grid of settings, trained one after another on one loaded model.

use std::str::FromStr;
use std::sync::atomic::AtomicBool;

use serde_json::{Value, json};

use super::train::train_with;
use crate::inputs::Record;
use crate::run::output::Settings;
use crate::{Base, Error, Event, Layers, Report, Result, Run, TrainConfig};

const MAX_TRIALS: usize = 1000;

/// A setting and the values to try, parsed from `NAME=VALUE,VALUE,...`.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Axis {
    name: String,
    values: Vec<String>,
}

impl FromStr for Axis {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, values) =
            text.split_once('=').ok_or("write NAME=VALUE,VALUE, as in learning-rate=1e-4,3e-4")?;
        Ok(Self { name: name.into(), values: values.split(',').map(|value| value.trim().into()).collect() })
    }
}

/// One point of the grid.
#[derive(Debug)]
#[non_exhaustive]
pub struct Trial {
    /// Its settings, as `NAME=VALUE NAME=VALUE`.
    pub name: String,
    /// What it made, or why it could not.
    pub result: Result<Report>,
    /// What it is ranked by: `--metric-for-best-model` on held-out data, or else the mean training loss.
    pub score: Option<f64>,
    /// That figure's name, such as `eval_loss`.
    pub metric: String,
    /// Trials are ranked only within a group, whose figures measure the same thing. Groups count from 0.
    pub group: usize,
}

fn grid(layers: &Layers, axes: &[Axis]) -> Result<Vec<(String, TrainConfig)>> {
    let mut points = vec![(Vec::new(), layers.clone())];
    for Axis { name, values } in axes {
        if points.len() * values.len() > MAX_TRIALS {
            return Err(Error::option("grid", format!("it has more than {MAX_TRIALS} points")));
        }
        let widen = |(names, layers): &(Vec<String>, Layers), value| {
            Ok(([&names[..], &[format!("{name}={value}")]].concat(), layers.clone().set(name, value)?))
        };
        points = points
            .iter()
            .flat_map(|point| values.iter().map(move |value| widen(point, value)))
            .collect::<Result<_>>()?;
    }
    let (mut trials, mut seen) = (Vec::new(), Vec::<(String, TrainConfig)>::new());
    for (names, layers) in points {
        let (name, mut config) = (names.join(" "), layers.config()?);
        if config.publishing.push {
            return Err(Error::option("push", "a sweep has many results; give the best to `temper push`"));
        }
        config.validate()?;
        let folder: String = name
            .chars()
            .map(|c| if c.is_ascii_alphanumeric() || "-.=".contains(c) { c } else { '_' })
            .collect();
        if seen.iter().any(|(other_folder, other)| *other_folder == folder || *other == config) {
            return Err(Error::option(
                "grid",
                format!("{name} is the same run as another point; name each setting and value once"),
            ));
        }
        seen.push((folder.clone(), config.clone()));
        config
            .logging
            .logging_dir
            .iter_mut()
            .chain([&mut config.output_dir])
            .for_each(|place| place.push(&folder));
        trials.push((name, config));
    }
    share_one_split(&mut trials, layers.config()?.data_seed())?;
    Ok(trials)
}

/// Holds the same rows out of every trial, whatever its `--seed`.
fn share_one_split(trials: &mut [(String, TrainConfig)], seed: u64) -> Result<()> {
    let first = trials[0].1.data_seed;
    for (_, config) in trials.iter_mut().filter(|(_, config)| config.data.eval_split.is_some()) {
        if config.data_seed != first {
            let cause = "--data-seed chooses the held-out rows, which must be the same in every trial; \
                         vary --seed, or give --eval-dataset";
            return Err(Error::option("grid", cause));
        }
        // A trial that was begun on a split of its own has to go on with it.
        let stored =
            Settings::read(&config.output_dir).ok().flatten().filter(|_| !config.checkpoints.overwrite);
        let has_own = stored.is_some_and(|stored| stored.get("data_seed").is_null());
        let adapter = config.model.adapter.as_deref().filter(|_| config.model.inherit != Some(false));
        let record = adapter.and_then(|adapter| Record::read(adapter).ok().flatten());
        let inherits = record.and_then(|record| record.rows?.split).is_some();
        if config.seed != seed && !has_own && !inherits {
            config.data_seed = config.data_seed.or(Some(seed));
        }
    }
    Ok(())
}

/// What defines a run's loss.
fn objective(config: &TrainConfig) -> Value {
    json!([config.method, config.method.implementation().loss_settings(config)])
}

/// A finished trial's figure.
struct Figure {
    metric: String,
    score: f64,
    /// More is better.
    merit: f64,
    /// What another figure must have in common with it, to be compared.
    basis: Value,
}

impl Figure {
    fn of(config: &TrainConfig, report: &Report, default_metric: &str) -> Self {
        let mut options = config.evaluation.clone();
        options.metric_for_best_model.get_or_insert(default_metric.into());
        let metric = options.metric();
        let samples = config.method.implementation().workload(config).sampling.is_some();
        let Some((found, score)) =
            report.evaluation.as_ref().and_then(|found| Some((found, found.get(metric)?)))
        else {
            // On sampled answers the training loss is about 0 whatever the policy, so each is alone in its group.
            let alone = samples.then_some(&config.output_dir);
            let mut data = config.data.clone();
            (data.system_prompt, data.packing) = (None, false);
            let basis = json!([alone, objective(config), config.model.model, config.dataset, data]);
            return Self {
                metric: "train_loss".into(),
                score: report.train_loss,
                merit: -report.train_loss,
                basis,
            };
        };
        // The run knows the split that it took from its adapter.
        let ran = Settings::read(&config.output_dir).ok().flatten().and_then(Settings::config);
        let ran = ran.as_ref().unwrap_or(config);
        let rows = match ran.data.eval_split {
            Some(size) => json!([ran.dataset, size, ran.data_seed()]),
            None => json!(if ran.eval_dataset.is_empty() { &ran.dataset } else { &ran.eval_dataset }),
        };
        let is_of_loss =
            metric == "loss" || found.metrics.contains_key(metric) && !metric.ends_with("accuracies");
        let tokens = (!samples).then_some(found.num_tokens);
        let loss = is_of_loss.then(|| json!([objective(config), tokens]));
        let basis = json!([metric, options.gain(1.0, 0.0), rows, found.num_examples, loss]);
        Self { metric: format!("eval_{metric}"), score, merit: options.gain(score, 0.0), basis }
    }
}

/// Trains `layers` with every combination of `axes`, each in its own folder inside the output
/// folder, and returns the trials group by group, best first. A failed trial comes last and does not stop the rest.
/// The same call resumes a sweep, and `stop` acts as in [`Run::with_stop`].
pub fn sweep(
    layers: &Layers,
    axes: &[Axis],
    stop: &AtomicBool,
    mut on_event: impl FnMut(Event),
) -> Result<Vec<Trial>> {
    let (points, mut base, mut trials) = (grid(layers, axes)?, Base::default(), Vec::new());
    let (first, mut bases) = (&points[0].1, Vec::new());
    let comparable = |config: &TrainConfig| config.method.implementation().comparable_metric();
    let has_several_losses = points.iter().any(|(_, config)| objective(config) != objective(first));
    let is_shared = points.iter().all(|(_, config)| comparable(config) == comparable(first));
    let default_metric = comparable(first).filter(|_| has_several_losses && is_shared).unwrap_or("loss");
    for (number, (name, config)) in (1..).zip(&points) {
        on_event(Event::Notice(format!("trial {number} of {}: {name}", points.len())));
        let result = match train_with(Run::new(config).with_base(&mut base).with_stop(stop), &mut on_event) {
            // Each later trial would call the failing teacher again, with a new allowance of calls.
            Err(fault @ (Error::Stopped { .. } | Error::Synth(_))) => return Err(fault),
            result => result.inspect_err(|fault| on_event(Event::Warning(format!("{name} failed: {fault}")))),
        };
        let figure = result.as_ref().ok().map(|report| Figure::of(config, report, default_metric));
        let mut trial =
            Trial { name: name.clone(), result, score: None, metric: String::new(), group: usize::MAX };
        let merit = figure.map_or(f64::NEG_INFINITY, |Figure { metric, score, merit, basis }| {
            trial.group = bases.iter().position(|known| *known == basis).unwrap_or(bases.len());
            bases.extend((trial.group == bases.len()).then_some(basis));
            (trial.metric, trial.score) = (metric, Some(score));
            merit
        });
        trials.push((merit, trial));
    }
    trials.sort_by(|a, b| a.1.group.cmp(&b.1.group).then(b.0.total_cmp(&a.0)));
    // Failed trials end the last group.
    trials.iter_mut().for_each(|(_, trial)| trial.group = trial.group.min(bases.len().saturating_sub(1)));
    if bases.len() > 1 {
        on_event(Event::Notice(format!(
            "the trials differ in their rows or in what their figure measures, so they are ranked in {} groups; \
             held-out data with --score and --metric-for-best-model can put them on one scale",
            bases.len()
        )));
    }
    Ok(trials.into_iter().map(|(_, trial)| trial).collect())
}
