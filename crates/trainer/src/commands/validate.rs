//! All that can be refused about a run without reading a file.

use crate::config::require_dataset;
use crate::job::with_defaults;
use crate::{Layers, Result, TrainConfig};

/// The steps before and after training.
pub(super) fn validate_steps(config: &TrainConfig) -> Result<()> {
    config.synthetic.validate(config)?;
    config.publishing.validate()
}

/// Everything but the data, which may be yet to come.
fn validate_settings(config: &TrainConfig) -> Result<()> {
    validate_steps(config)?;
    with_defaults(config, &*config.method.implementation(), &mut drop).map(drop)
}

impl TrainConfig {
    /// Refuses all that can be refused without reading a file.
    pub fn validate(&self) -> Result<()> {
        validate_settings(self)?;
        if self.synthetic.use_agentic { Ok(()) } else { require_dataset(&self.dataset) }
    }
}

impl Layers {
    /// The defaults, with every source over them.
    pub fn config(&self) -> Result<TrainConfig> {
        self.checked_by(validate_settings)
    }
}
