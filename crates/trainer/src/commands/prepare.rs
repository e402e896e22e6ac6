//! The examples that a run would get.

use chat_data::{ChatTokenizer, Splits};

use crate::event::Events;
use crate::inputs::{ModelSource, Reader};
use crate::job::{Resolved, with_defaults};
use crate::{Event, Result, TrainConfig};

/// The examples that a run would get, and the tokenizer to read them with.
#[derive(Debug)]
#[non_exhaustive]
pub struct Prepared {
    /// The model's tokenizer and chat template.
    pub tokenizer: ChatTokenizer,
    /// The examples. What happened to their rows is in each set's summary.
    pub splits: Splits,
    /// The settings that the run would have, such as the lower limits of a smoke run.
    pub config: TrainConfig,
}

/// Tokenises data exactly as a run does. No weights are downloaded or read.
///
/// ```
/// use trainer::TrainConfig;
///
/// # let (model, chats) = ("../test-support/fixtures/qwen3", "../test-support/fixtures/chats.jsonl");
/// # let cache = tempfile::tempdir()?;
/// let mut config = TrainConfig::sft(model, chats);
/// # config.data.dataset_cache_dir = Some(cache.path().into());
/// config.data.eval_split = Some(4.0);
/// let splits = trainer::prepare(&config, |event| eprintln!("{event}"))?.splits;
/// assert_eq!(splits.eval.map(|eval| eval.len()), Some(4));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn prepare(config: &TrainConfig, mut on_event: impl FnMut(Event)) -> Result<Prepared> {
    let events: Events<'_> = &mut on_event;
    config.validate()?;
    let method = config.method.implementation();
    let (config, task) = (with_defaults(config, &*method, events)?, method.task());
    let source = ModelSource::open_with(&config.model, None, events, |_| Ok(()))?;
    let config = Resolved::new(config, task, &source, events)?;
    let reader = Reader { source: &source, options: &config.data, task, seed: config.data_seed() };
    let splits = reader.splits(&config.dataset, &config.eval_dataset, events)?;
    Ok(Prepared { tokenizer: source.tokenizer, splits, config: config.clone() })
}
