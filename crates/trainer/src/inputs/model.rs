//! All of a model but its weights. This is quick to load, so faults in the data show first.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use chat_data::ChatTokenizer;
use hub::{HubOptions, Needs};
use lora::{NewToken, SavedAdapter};
use models::ModelConfig;

use super::base::BaseCheck;
use super::download::fetch;
use super::fingerprint::Fingerprint;
use super::foreign::foreign_tokenizer;
use super::merged::MergedRecord;
use super::objective::ObjectiveSettings;
use super::record::{PeftBase, Record, TurnEnd};
use super::rows::RowSettings;
use crate::event::Events;
use crate::stored::read_json;
use crate::{Error, Event, ModelOptions, Quantization, Result};

pub(crate) struct ModelSource<Config = ModelConfig> {
    /// A Hub name or an absolute path, so that an adapter can find its base from anywhere.
    pub name: String,
    /// Its revision is the commit that the tokenizer came from, so that the weights come from there too.
    pub hub: HubOptions,
    pub config: Config,
    /// Whether the checkpoint has its text model inside one with a vision tower.
    pub is_multimodal: bool,
    pub base: BaseCheck,
    /// How rows became, or are becoming, the adapter's examples.
    pub rows: Option<RowSettings>,
    /// The settings of the method that the adapter was, or is being, trained by.
    pub objective: Option<ObjectiveSettings>,
    /// Whether the adapter's run had `--legacy-rows`, as every run from before the option had.
    pub has_legacy_rows: bool,
    /// See [`ModelOptions::given`].
    pub given: BTreeSet<String>,
    /// How the adapter's base was held in training, if the adapter says.
    pub trained_quantization: Option<Quantization>,
    pub tokenizer: ChatTokenizer,
    /// Those that this command adds to it.
    pub new_tokens: Vec<NewToken>,
    /// The rows that the adapter gives the embedding, if they are not the model's.
    pub adapters_vocabulary: Option<usize>,
    pub quantization: Quantization,
    /// Whether that is a default which the weights, once they are here, may overrule.
    pub awaits_weights: bool,
    /// The one that the adapter was, or is being, trained with.
    pub system_prompt: Option<String>,
    /// The template's markers that the adapter gives as the model's own EOS.
    pub turn_end: Option<TurnEnd>,
}

impl<Config> ModelSource<Config> {
    /// `configure` reads what is wanted from the model's folder. Looking at data needs nothing.
    /// If the model is the one that `pin` names, it is taken at the commit that follows the name.
    pub fn open_with(
        options: &ModelOptions,
        pin: Option<(&str, &str)>,
        events: Events<'_>,
        configure: fn(&Path) -> Result<Config>,
    ) -> Result<Self> {
        let adapter = options.adapter.as_deref();
        let base = adapter.map(PeftBase::read).transpose()?.unwrap_or_default();
        let record = adapter.map(Record::read).transpose()?.flatten();
        let name = options.model.clone().or(base.name.clone());
        let name = name.ok_or_else(|| Error::option("model", "is needed; give a folder or a Hub name"))?;

        let mut hub = HubOptions::from_env()?;
        hub.local_files_only |= options.local_files_only;
        let is_local = Path::new(&name).is_dir();
        let is_adapters_own = base.name.as_ref() == Some(&name);
        let recorded = base.revision.or(record.as_ref().and_then(|record| record.revision.clone()));
        let pinned = pin.filter(|(model, _)| *model == name && !is_local).map(|(_, commit)| commit.into());
        hub.revision =
            pinned.or(options.revision.clone()).or(recorded.filter(|_| !is_local && is_adapters_own));
        if options.model.is_none() && !is_local && !hub::is_repo_name(&name) {
            let cause = format!("the adapter's base is no longer in {name}; say where it is now");
            return Err(Error::option("model", cause));
        }
        let (folder, inherits) =
            (fetch(&name, Needs::Tokenizer, &hub, events)?, options.inherit != Some(false));
        if !is_local {
            // A snapshot's folder has its commit's name.
            hub.revision = folder.file_name().map(|commit| commit.to_string_lossy().into_owned());
        }
        let config = configure(&folder)?;

        let tokenizer = match adapter.zip(record.as_ref()) {
            Some((adapter, record)) => {
                ChatTokenizer::load(adapter, &options.template.clone().or(record.template.clone()))?
            }
            None => match adapter.filter(|_| inherits) {
                Some(adapter) => foreign_tokenizer(adapter, &folder, &options.template)?,
                None => ChatTokenizer::load(&folder, &options.template)?,
            },
        };
        let (tokenizer, new_tokens) = with_new_tokens(tokenizer, options)?;
        tokenizer.notices().iter().for_each(|notice| events(Event::Notice(notice.clone())));
        let inherited = record.as_ref().filter(|_| inherits);
        let rows =
            inherited.and_then(|record| record.rows.clone().or_else(|| RowSettings::of_run_around(adapter?)));
        let settings = read_json(&folder.join("config.json")).unwrap_or_default();
        let merged =
            if adapter.is_none() { MergedRecord::in_config(&settings) } else { MergedRecord::default() };
        let rows = rows.or(merged.rows.filter(|_| inherits));
        let rows_are_legacy = rows.as_ref().is_some_and(|rows| rows.legacy_rows);
        let trained_quantization = record.as_ref().map(|record| record.quantization).or(base.quantization);
        let system_prompt = inherited.and_then(|record| record.system_prompt.clone());
        let quantization = options.quantization.or(trained_quantization).unwrap_or_default();
        let turn_end = record.as_ref().and_then(|record| record.turn_end.clone()).or(merged.turn_end);
        let absolute =
            is_local.then(|| std::fs::canonicalize(&name).ok()?.into_os_string().into_string().ok());
        let name = absolute.flatten().unwrap_or(name);
        Ok(Self {
            is_multimodal: settings["text_config"].is_object(),
            base: BaseCheck::new(options, record.as_ref(), base.name.as_ref() != Some(&name)),
            rows,
            objective: inherited.and_then(|record| record.objective.clone()),
            has_legacy_rows: record
                .as_ref()
                .map_or(rows_are_legacy, |record| record.rows.as_ref().is_none_or(|rows| rows.legacy_rows)),
            given: options.given.clone(),
            trained_quantization,
            name,
            hub,
            config,
            tokenizer,
            new_tokens,
            adapters_vocabulary: None,
            quantization,
            awaits_weights: false,
            system_prompt,
            turn_end,
        })
    }
}

/// An adapter that has begun has no rows for more tokens, so its tokenizer must have them all.
fn with_new_tokens(
    tokenizer: ChatTokenizer,
    options: &ModelOptions,
) -> Result<(ChatTokenizer, Vec<NewToken>)> {
    if options.new_tokens.is_empty() {
        return Ok((tokenizer, Vec::new()));
    }
    let (grown, tokens) = tokenizer.with_tokens(&options.new_tokens)?;
    match &options.adapter {
        None => Ok((grown, tokens.into_iter().map(|(id, pieces)| NewToken { id, pieces }).collect())),
        Some(_) if grown.added_tokens() == tokenizer.added_tokens() => Ok((tokenizer, Vec::new())),
        Some(_) => Err(Error::option(
            "add-tokens",
            "--adapter has no rows for these; merge it with `temper export`, and train that model",
        )),
    }
}

impl ModelSource {
    pub fn open(options: &ModelOptions, events: Events<'_>) -> Result<Self> {
        Self::open_pinned(options, None, events)
    }

    pub fn open_pinned(
        options: &ModelOptions,
        pin: Option<(&str, &str)>,
        events: Events<'_>,
    ) -> Result<Self> {
        let mut source = Self::open_with(options, pin, events, |folder| Ok(ModelConfig::load(folder)?))?;
        // A fault in the adapter is left for its loader to name.
        let saved = |folder: &PathBuf| SavedAdapter::open(folder, &source.config.footprint().linears).ok();
        source.adapters_vocabulary =
            options.adapter.as_ref().and_then(|folder| saved(folder)?.config().vocabulary);
        source.is_multimodal &= source.config.has_multimodal_class();
        if source.quantization == Quantization::Nf4 && source.trained_quantization.is_none() {
            // Weights that are not at hand are looked at once they have been downloaded.
            let folder = source.weights_at_hand();
            source.keep_fine_tune(folder.as_deref(), options.quantization.is_some(), events);
        }
        Ok(source)
    }

    /// NF4 is the default only for a model that has no merged fine-tune to lose. Faults in the weights are
    /// left for their loader to name.
    fn keep_fine_tune(&mut self, folder: Option<&Path>, asks_for_nf4: bool, events: Events<'_>) {
        let is_on_grid = folder.is_some_and(|folder| models::lies_on_nf4_grid(folder).unwrap_or(false));
        self.awaits_weights = folder.is_none() && !asks_for_nf4;
        if asks_for_nf4 && is_on_grid {
            events(Event::Warning(format!(
                "{} is a merged QLoRA model, and --quantization nf4 rounds its fine-tune away; leave that out, \
                 or use int8, or the folder that `temper export --format nf4` makes of it",
                self.name
            )));
        } else if !asks_for_nf4 && (is_on_grid || self.config.is_merged) {
            (self.quantization, self.awaits_weights) = (Quantization::None, false);
            events(Event::Notice(
                "this is a merged model, so it is not quantised again; --quantization int8 halves its memory"
                    .into(),
            ));
        }
    }

    /// Does that for weights that have just been downloaded into `folder`. A run `is_planned` for NF4 already.
    pub fn settle_quantization(&mut self, folder: &Path, is_planned: bool, events: Events<'_>) -> Result<()> {
        if self.awaits_weights {
            self.keep_fine_tune(Some(folder), false, events);
            if is_planned && self.quantization != Quantization::Nf4 {
                let cause =
                    "this run was planned for NF4 before the weights were known; give the same command again";
                return Err(Error::Misuse(cause.into()));
            }
        }
        Ok(())
    }

    /// The folder with the weights, which are downloaded if need be, and must be the adapter's.
    pub fn weights(&self, events: Events<'_>) -> Result<PathBuf> {
        let folder = self.fetch_weights(events)?;
        self.base.check(&self.name, &folder, events)?;
        Ok(folder)
    }

    /// That folder, unless it would take a download.
    pub fn weights_at_hand(&self) -> Option<PathBuf> {
        fetch(&self.name, Needs::Weights, &self.hub.clone().with_local_files_only(true), &mut drop).ok()
    }

    /// What identifies the weights.
    pub fn fingerprint(&self, events: Events<'_>) -> Result<&Fingerprint> {
        self.base.check(&self.name, &self.fetch_weights(events)?, events)
    }

    /// The tokens that end an answer: the template's, and the checkpoint's own.
    pub fn stop_tokens(&self) -> Vec<u32> {
        [self.tokenizer.stop_tokens(), &self.config.stop_tokens].concat()
    }

    /// Whether the adapter was trained on plain text, with no chat template.
    pub fn is_plain(&self) -> bool {
        self.rows.as_ref().is_some_and(|rows| rows.plain)
    }

    fn fetch_weights(&self, events: Events<'_>) -> Result<PathBuf> {
        // A commit never changes, so the Hub has nothing to say about weights that are in the cache.
        fetch(&self.name, Needs::Weights, &self.hub.clone().with_local_files_only(true), events)
            .or_else(|_| fetch(&self.name, Needs::Weights, &self.hub, events))
    }

    pub fn record(&self) -> Record {
        let template = self.tokenizer.saved_options().clone();
        Record {
            revision: self.hub.revision.clone(),
            base: self.base.found().cloned(),
            rows: self.rows.clone(),
            objective: self.objective.clone(),
            quantization: self.quantization,
            system_prompt: self.system_prompt.clone(),
            template,
            turn_end: self.turn_end.clone(),
        }
    }

    pub fn check_token(&self, token: u32) -> Result<()> {
        let rows = self.adapters_vocabulary.unwrap_or(self.config.vocabulary);
        let vocabulary = self.new_tokens.iter().map(|new| new.id as usize + 1).fold(rows, usize::max);
        if (token as usize) < vocabulary { Ok(()) } else { Err(Error::UnknownToken { token, vocabulary }) }
    }
}
