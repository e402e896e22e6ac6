//! An export from start to finish.

use std::path::{Path, PathBuf};

use crate::job::Job;
use crate::staging::{self, Staging};
use crate::weights::Weights;
use crate::{Base, Drift, Error, Export, Fidelity, Format, GgufType, Progress, Result, gguf, transformers};

/// What an export made.
#[derive(Debug, Clone, PartialEq)]
#[non_exhaustive]
pub struct Written {
    /// The new files, with the weights first.
    pub files: Vec<PathBuf>,
    /// Their size in all.
    pub bytes: u64,
    /// How far the weights are from the adapter's own. An adapter that is written alone has none.
    pub drift: Option<Drift>,
    /// The weights that the adapter was merged into, where there was a choice.
    pub base: Option<Base>,
    /// How its answers compare with the trained model's, if there was text to try.
    pub fidelity: Option<Fidelity>,
    /// What the result does differently from its source.
    pub warnings: Vec<String>,
}

impl Export<'_> {
    /// Writes it into `folder`, which is made if need be.
    pub fn write(&self, folder: &Path, mut on_progress: impl FnMut(Progress)) -> Result<Written> {
        self.write_reporting(folder, &mut on_progress)
    }

    fn write_reporting(&self, folder: &Path, on_progress: &mut dyn FnMut(Progress)) -> Result<Written> {
        self.format.check(folder)?;
        let mut warnings = Vec::new();
        let weights = Weights::open(self, &mut warnings)?;
        let mut job = Job { export: self, weights, staging: Staging::new(folder)?, warnings, on_progress };
        let fidelity = match self.format {
            Format::Merged | Format::Nf4 => transformers::write(&mut job)?,
            Format::Gguf(kind) => gguf::write_model(&mut job, kind)?,
            Format::GgufAdapter(kind) => gguf::write_adapter(&mut job, kind).map(|()| None)?,
        };
        let ((files, bytes), weights) = (job.staging.publish()?, &job.weights);
        let is_merged = !matches!(self.format, Format::GgufAdapter(_));
        let base = Some(weights.recipe.base).filter(|_| is_merged && weights.has_two_bases());
        Ok(Written { files, bytes, drift: weights.sums.drift(), base, fidelity, warnings: job.warnings })
    }
}

impl Format {
    /// Checks that it can be written, and into `folder`, without reading a model. A model for
    /// transformers needs a folder of its own; a GGUF file needs only its name to be free.
    pub fn check(self, folder: &Path) -> Result<()> {
        match self {
            Self::Merged | Self::Nf4 => staging::require_empty(folder),
            Self::Gguf(kind) => staging::require_free(&folder.join(kind.file_name("model")))
                .and_then(|()| gguf::require_none_for(folder, kind)),
            Self::GgufAdapter(GgufType::Q8_0 | GgufType::Q4KM) => {
                Err(Error::Usage("an adapter on its own is not quantised; choose f16 or bf16".into()))
            }
            Self::GgufAdapter(kind) => staging::require_free(&folder.join(kind.file_name("adapter"))),
        }
    }
}
