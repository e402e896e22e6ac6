//! What a run that is resumed keeps from its earlier part.

use std::path::PathBuf;

use chat_data::ChatTokenizer;
use engine::World;
use serde::{Deserialize, Serialize};

use super::output::{Settings, newest_record};
use crate::inputs::{ModelSource, Record};
use crate::{Events, ModelOptions, Quantization, Result, TrainConfig};

/// The run in the output folder, as far as it can be read. Faults are reported later, with the folder locked.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct EarlierRun {
    settings: Option<Settings>,
    /// That of its newest checkpoint or adapter, if it saved any.
    record: Option<Record>,
    /// The folder of that record.
    saved: Option<PathBuf>,
}

impl EarlierRun {
    /// Only the main process reads the folder.
    pub fn of(config: &TrainConfig, world: &World) -> Result<Self> {
        let (folder, mut own) = (&config.output_dir, Self::default());
        if world.is_main() && !config.checkpoints.overwrite {
            let (saved, record) = newest_record(folder).unzip();
            own = Self { settings: Settings::read(folder).ok().flatten(), record, saved };
        }
        Ok(world.broadcast(own)?)
    }

    /// Gives every process the main one's clock, for a template that reads it.
    pub fn share_time(&self, options: &mut ModelOptions, world: &World) -> Result<()> {
        if world.size() > 1 {
            let mut opened = options.clone();
            if world.is_main() {
                self.open(&mut opened, &mut |_| world.keep_waiting())?;
            }
            let (time, first) = (&mut options.template.template_time, opened.template.template_time);
            *time = time.take().or(world.broadcast(first)?);
        }
        Ok(())
    }

    /// Whether that run has `--legacy-rows`, as every run from before the option has.
    pub fn has_legacy_rows(&self) -> bool {
        self.record.as_ref().and(self.settings.as_ref()).is_some_and(|run| *run.get("legacy_rows") != false)
    }

    fn text(&self, option: &str) -> Option<&str> {
        self.settings.as_ref()?.get(option).as_str()
    }

    /// Opens the model as that run had it: on the same day, and at the same commit, wherever its branch is now.
    pub fn open(&self, options: &mut ModelOptions, events: Events<'_>) -> Result<ModelSource> {
        let time = &mut options.template.template_time;
        *time = time.take().or(self.text("template_time").map(String::from));
        if options.adapter.is_some() {
            // A run from before the option took nothing from its adapter.
            let stored = self.record.as_ref().and(self.settings.as_ref());
            options.inherit =
                options.inherit.or(Some(stored.is_none_or(|stored| *stored.get("inherit") == true)));
        }
        if self.record.is_some() && self.text("quantization") == Some("nf4") {
            // That run has begun on NF4, whatever the default for its model is.
            options.quantization = options.quantization.or(Some(Quantization::Nf4));
        }
        let commit = self.record.as_ref().and_then(|record| record.revision.as_deref());
        let pin =
            self.text("model").zip(commit).filter(|_| self.text("revision") == options.revision.as_deref());
        let mut source = ModelSource::open_pinned(options, pin, events)?;
        // Such runs overruled a Mistral model's `tokenizer.json`, as the tokenizer that they saved still does.
        if let Some(saved) = &self.saved
            && self.has_legacy_rows()
            && source.config.architecture == "mistral"
        {
            source.tokenizer = ChatTokenizer::load(
                saved,
                &options.template.clone().or(source.tokenizer.saved_options().clone()),
            )?;
        }
        options.template.template_time = source.tokenizer.template_time().map(String::from);
        Ok(source)
    }

    /// Whether `source` may stand for that run's model. `None` leaves it to their names.
    pub fn accepts(
        &self,
        source: &ModelSource,
        options: &ModelOptions,
        events: Events<'_>,
    ) -> Result<Option<bool>> {
        let Some(record) = &self.record else { return Ok(None) };
        let is_same_commit = record.revision.is_some() && record.revision == source.hub.revision;
        if options.allow_other_base || is_same_commit {
            return Ok(Some(true));
        }
        record.base.as_ref().map(|base| Ok(base == source.fingerprint(events)?)).transpose()
    }
}
