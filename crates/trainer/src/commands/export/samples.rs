//! Text like the training data, for an export to fit its rounding to and to be judged on.

use std::path::Path;

use chat_data::{Dataset, Message, Sequence, Task};
use engine::{Device, Purpose};

use crate::inputs::run_files::{SETTINGS, run_config};
use crate::inputs::{ModelSource, Reader};
use crate::stored::read_json;
use crate::{Event, Events, ExportConfig, ModelOptions, Prompt, Result, Sampling, Trainer};

/// The examples that are offered for each use, of which the export takes as many as it has time for.
const EXAMPLES: usize = 128;
/// Fewer held-out examples than this are too few to judge by.
const FEWEST_HELD_OUT: usize = 16;
/// Where the model must write the text itself: the examples for each use, and the most tokens in a turn.
const WRITTEN_EXAMPLES: usize = 24;
const WRITTEN_TOKENS: usize = 48;

#[derive(Default)]
pub(super) struct Samples {
    pub calibration: Vec<Sequence>,
    pub test: Vec<Sequence>,
}

/// Up to `count` examples from all over `dataset`. They are out of order, since a file is often sorted by kind.
fn spread(dataset: &Dataset, count: usize) -> Vec<Sequence> {
    let order = dataset.plan(chat_data::Order::Shuffled { seed: 0, epoch: 0 }, 1);
    order.iter().flatten().take(count).map(|index| dataset.example(*index).sequence).collect()
}

impl Samples {
    /// From `--dataset`; or else from the run's own data; or else from the model itself.
    pub fn gather(config: &ExportConfig, source: &ModelSource, events: Events<'_>) -> Result<Self> {
        let mut samples = if config.dataset.is_empty() {
            let adapter = config.model.adapter.as_deref();
            let found =
                adapter.ok_or("there is no run".into()).and_then(|own| Self::of_run(own, source, events));
            found.unwrap_or_else(|cause| {
                events(Event::Notice(format!(
                    "the training data is not at hand ({cause}), so the export is fitted to and judged on chats \
                     that the model makes up; --dataset with rows like those of training gives a better one"
                )));
                Self::default()
            })
        } else {
            Self::given(config, source)?
        };
        let is_answered = |sequence: &Sequence| sequence.prompt_len() < sequence.tokens().len();
        if !samples.test.iter().any(is_answered) {
            samples.let_the_model_write(&config.model, events)?;
        }
        Ok(samples)
    }

    fn halves(mut sequences: Vec<Sequence>) -> Self {
        Self { test: sequences.split_off(sequences.len() / 2), calibration: sequences }
    }

    fn given(config: &ExportConfig, source: &ModelSource) -> Result<Self> {
        let paths = &config.dataset;
        let read = |task| {
            let (options, seed) = source.inherit((&config.data_options(), None), task, paths, &mut drop)?;
            Reader { source, options: &options, task, seed: seed.unwrap_or(0) }
                .for_evaluation(paths, &mut drop)
        };
        let dataset = read(Task::Supervised).or_else(|fault| read(Task::Prompts).map_err(|_| fault))?;
        Ok(Self::halves(spread(&dataset, 2 * EXAMPLES)))
    }

    /// From the data of the run that `adapter` lies in, or else why not.
    fn of_run(adapter: &Path, source: &ModelSource, events: Events<'_>) -> Result<Self, String> {
        let run = run_config(adapter).ok_or("the adapter is not in its run's folder")?;
        // A user's own method is not in the config.
        let task = source.rows.as_ref().map_or(run.method.task(), |rows| rows.task);
        let reader = Reader { source, options: &run.data, task, seed: run.data_seed() };
        let splits = reader.for_training(&run.dataset, &run.eval_dataset, &mut drop);
        let splits = splits.map_err(|fault| fault.to_string())?;
        let stored = read_json(&adapter.join("..").join(SETTINGS)).unwrap_or_default();
        if stored["resolved"]["train_data_hash"] != splits.train.summary().fingerprint {
            events(Event::Warning(
                "the run's data has changed since training, and the export is fitted to and judged on it as it \
                 is now; --dataset names other rows"
                    .into(),
            ));
        }
        Ok(match splits.eval.filter(|held_out| held_out.len() >= FEWEST_HELD_OUT) {
            Some(held_out) => {
                Self { calibration: spread(&splits.train, EXAMPLES), test: spread(&held_out, EXAMPLES) }
            }
            None => Self::halves(spread(&splits.train, 2 * EXAMPLES)),
        })
    }

    /// Has the trained model answer the prompts, and make those up too if there are none.
    fn let_the_model_write(&mut self, model: &ModelOptions, events: Events<'_>) -> Result<()> {
        let (model, purpose) =
            (ModelOptions { dtype: None, ..model.clone() }, Purpose { trains: false, samples: true });
        let (device, source) = (Device::choose_leniently(model.device)?, ModelSource::open(&model, events)?);
        let trainer = Trainer::from_source(source, device, &model, purpose, events)?;
        let prompts = if self.test.is_empty() {
            made_up_prompts(&trainer)?
        } else {
            let sides =
                [&self.calibration, &self.test].into_iter().flat_map(|all| all.iter().take(WRITTEN_EXAMPLES));
            sides.map(|prompt| Prompt::new(prompt.tokens().to_vec(), 0)).collect()
        };
        let sampling = Sampling::greedy(WRITTEN_TOKENS);
        let answers = trainer.sample(&prompts, &sampling)?.concat();
        let join = |(prompt, answer): (&Prompt, crate::Completion)| {
            Sequence::new([&prompt.tokens[..], &answer.tokens].concat(), prompt.tokens.len())
        };
        *self = Self::halves(prompts.iter().zip(answers).map(join).collect());
        Ok(())
    }
}

/// The model goes on from the opening of a user's turn, and what it writes is put to it as that turn.
fn made_up_prompts(trainer: &Trainer) -> Result<Vec<Prompt>> {
    let ask = |text: &str| {
        let turns = trainer.system_prompt().map(Message::system).into_iter().chain([Message::user(text)]);
        trainer.tokenizer().prompt(&turns.collect::<Vec<_>>())
    };
    let (one, other) = (ask("a")?, ask("I")?);
    let opening = one.iter().zip(&other).take_while(|(one, other)| one == other).count();
    let opening = Prompt::new(one[..opening.max(1)].to_vec(), 0).with_count(2 * WRITTEN_EXAMPLES);
    let mut sampling = Sampling::greedy(WRITTEN_TOKENS);
    sampling.temperature = Some(1.0);
    let questions = trainer.sample(&[opening], &sampling)?.concat();
    questions.iter().map(|question| Ok(Prompt::new(ask(&question.text)?, 0))).collect()
}
