//! Whether a model is the one that an adapter was trained on.

use std::path::Path;
use std::sync::OnceLock;

use super::fingerprint::Fingerprint;
use super::record::Record;
use crate::event::Events;
use crate::{Error, Event, ModelOptions, Result};

pub(crate) struct BaseCheck {
    /// What the adapter's record says. Other programs' adapters, and earlier ones, say nothing.
    trained_on: Option<Fingerprint>,
    allows_other: bool,
    /// Whether the user named another model than the adapter does.
    is_renamed: bool,
    found: OnceLock<Fingerprint>,
}

impl BaseCheck {
    pub fn new(options: &ModelOptions, record: Option<&Record>, is_renamed: bool) -> Self {
        let trained_on = record.and_then(|record| record.base.clone());
        Self { trained_on, allows_other: options.allow_other_base, is_renamed, found: OnceLock::new() }
    }

    /// The fingerprint of the weights, once they have been [checked](Self::check).
    pub fn found(&self) -> Option<&Fingerprint> {
        self.found.get()
    }

    /// Identifies the weights of the model `name`, and refuses them if they are not the adapter's.
    pub fn check(&self, name: &str, weights: &Path, events: Events<'_>) -> Result<&Fingerprint> {
        if let Some(found) = self.found() {
            return Ok(found);
        }
        let found = Fingerprint::of(weights)?;
        self.compare(name, &found, self.trained_on.as_ref(), events)?;
        Ok(self.found.get_or_init(|| found))
    }

    /// The same, for an adapter that comes after the weights.
    pub fn check_later(&self, name: &str, adapter: &Path) -> Result<()> {
        let trained_on = Record::read(adapter)?.and_then(|record| record.base);
        self.found().map_or(Ok(()), |found| self.compare(name, found, trained_on.as_ref(), &mut |_| {}))
    }

    fn compare(
        &self,
        name: &str,
        found: &Fingerprint,
        trained_on: Option<&Fingerprint>,
        events: Events<'_>,
    ) -> Result<()> {
        let Some(trained_on) = trained_on.filter(|trained_on| *trained_on != found) else { return Ok(()) };
        if self.is_renamed && found.may_be_original_of(trained_on) {
            events(Event::Notice(format!(
                "taking {name} for the original of the quantised checkpoint that the adapter was trained on: \
                 their embeddings and norms are the same"
            )));
        } else if self.allows_other {
            events(Event::Notice(format!("{name} has other weights than the adapter was trained on")));
        } else {
            return Err(Error::OtherBase { model: name.into() });
        }
        Ok(())
    }
}
