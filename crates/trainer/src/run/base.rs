//! A model that stays loaded between runs.

use engine::{Device, Purpose};

use crate::inputs::ModelSource;
use crate::{Events, ModelOptions, Result, Trainer};

/// Keeps a model loaded from one [`Run`](crate::Run) to the next.
#[derive(Default)]
pub struct Base(Option<(ModelOptions, Trainer)>);

impl Base {
    pub(super) fn load(
        &mut self,
        source: ModelSource,
        device: (Device, String),
        options: &ModelOptions,
        purpose: Purpose,
        events: Events<'_>,
    ) -> Result<&mut Trainer> {
        // Each run loads its own adapter, and its template is no part of the weights.
        let mut weights = ModelOptions { adapter: None, inherit: None, ..options.clone() };
        (weights.template, weights.given) = Default::default();
        let found = source.fingerprint(events)?;
        let is_same = |(loaded, trainer): &(ModelOptions, Trainer)| {
            *loaded == weights && trainer.source.base.found() == Some(found)
        };
        let trainer = match self.0.take().filter(is_same) {
            Some((_, mut trainer)) => {
                trainer.source = ModelSource { quantization: trainer.source.quantization, ..source };
                trainer
            }
            None => Trainer::from_source(source, device, &weights, purpose, events)?,
        };
        Ok(&mut self.0.insert((weights, trainer)).1)
    }
}
