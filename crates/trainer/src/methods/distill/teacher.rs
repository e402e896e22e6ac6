//! The model whose predictions are learnt.

use std::path::Path;

use chat_data::{ChatTokenizer, SpecialTokens};
use engine::{Device, Policy, Purpose};
use serde_json::{Value, json};

use crate::inputs::{Fingerprint, ModelSource};
use crate::stored::checksum;
use crate::{Batch, Error, Event, Events, ModelOptions, Result, Trainer};

pub(super) struct Teacher {
    /// Without one, the teacher is the student's reference policy: its base, with the teacher's adapter if any.
    separate: Option<Trainer>,
    /// Its weights and its adapter, by content.
    pub identity: Value,
}

/// Refuses a teacher in whose vocabulary a token means something else. Its tables may have more padding.
pub(super) fn check_vocabulary(teacher: &ModelSource, student: &ChatTokenizer) -> Result<()> {
    let added =
        [student, &teacher.tokenizer].map(|tokenizer| tokenizer.added_tokens().pop().map_or(0, |id| id + 1));
    for id in 0..added.into_iter().fold(teacher.config.vocabulary as u32, u32::max) {
        let [own, other] = [student, &teacher.tokenizer].map(|it| it.decode(&[id], SpecialTokens::Keep));
        let (own, other) = (own?, other?);
        if own != other {
            let cause = format!(
                "token {id} is {other:?} to {} and {own:?} to the student, and distillation compares their \
                 predictions token by token; choose a teacher with the same tokenizer, or train on its answers \
                 with `temper synth`",
                teacher.name
            );
            return Err(Error::option("teacher-model", cause));
        }
    }
    Ok(())
}

fn identity(weights: Option<&Fingerprint>, adapter: Option<&Path>) -> Result<Value> {
    let files = adapter
        .into_iter()
        .flat_map(|folder| ["safetensors", "bin"].map(|kind| folder.join(format!("adapter_model.{kind}"))));
    let adapter = files.filter(|file| file.exists()).map(|file| checksum(&file)).next().transpose()?;
    Ok(json!({"weights": weights.map(|found| &found.weights), "adapter": adapter}))
}

impl Teacher {
    /// A model of its own, on the student's `device`.
    pub fn load(
        source: ModelSource,
        options: &ModelOptions,
        device: Device,
        events: Events<'_>,
    ) -> Result<Self> {
        let events: Events<'_> = &mut |event| match event {
            Event::Notice(text) if text.starts_with("device:") => {}
            Event::Notice(text) => events(Event::Notice(format!("teacher {text}"))),
            other => events(other),
        };
        let purpose = Purpose { trains: false, samples: false };
        let teacher = Trainer::from_source(source, (device, String::new()), options, purpose, events)?;
        let identity = identity(teacher.source.base.found(), options.adapter.as_deref())?;
        Ok(Self { separate: Some(teacher), identity })
    }

    /// The `student`'s own base, with `adapter` or bare.
    pub fn within(student: &mut Trainer, adapter: Option<&Path>) -> Result<Self> {
        if let Some(folder) = adapter {
            student.source.base.check_later(&student.source.name, folder)?;
            student.engine.load_reference(folder)?;
        }
        Ok(Self { separate: None, identity: identity(None, adapter)? })
    }

    /// `batch`, with the teacher's predictions for its targets.
    pub fn teach(&self, student: &Trainer, batch: Batch) -> Result<Batch> {
        Ok(match &self.separate {
            Some(teacher) => teacher.engine.teach(Policy::Live, batch)?,
            None => student.engine.teach(Policy::Reference, batch)?,
        })
    }
}
