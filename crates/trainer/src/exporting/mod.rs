//! Writing a model for other programs.

mod config;
mod drift;

use std::fmt;
use std::path::{Path, PathBuf};

use export::{Base, Export};
use serde::Serialize;

use crate::budget::size;
use crate::engine::load_options;
use crate::event::Events;
use crate::source::Source;
use crate::{Event, Phase, Precision, Quantization, Result};
pub use config::{ExportConfig, ExportFormat, GgufType, MergeBase};
use drift::Comparison;
pub use drift::OutputDrift;
pub use export::Drift;

/// A warning follows if rounding leaves less than this share of the adapter's change.
const ENOUGH_KEPT: f64 = 0.9;

/// What [`export`](export()) made.
#[derive(Debug, Clone, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Exported {
    /// The folder.
    pub output_dir: PathBuf,
    /// The new files in it, with the weights first.
    pub files: Vec<PathBuf>,
    /// Their size in all.
    pub bytes: u64,
    /// How far its layers are from the adapter's own.
    pub drift: Option<Drift>,
    /// How far its predictions are, if there was a dataset.
    pub output_drift: Option<OutputDrift>,
}

impl fmt::Display for Exported {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_gguf = |file: &&PathBuf| file.extension().is_some_and(|extension| extension == "gguf");
        let place = self.files.iter().find(is_gguf).unwrap_or(&self.output_dir);
        write!(formatter, "wrote {} ({})", place.display(), size(self.bytes))?;
        if let Some(drift) = &self.drift {
            write!(formatter, "\ndrift: the layers' outputs differ by {:.2}%", 100.0 * drift.layer_error)?;
            if let Some(kept) = drift.change_kept {
                write!(formatter, ", and keep {:.1}% of the adapter's change", 100.0 * kept)?;
            }
        }
        self.output_drift.iter().try_for_each(|drift| write!(formatter, "\ndrift: {drift}"))
    }
}

/// Merges an adapter into its model, and writes the result for transformers or llama.cpp.
///
/// ```
/// use trainer::{ExportConfig, ModelOptions};
///
/// # let folder = tempfile::tempdir()?;
/// let mut model = ModelOptions::new("tests/fixtures/qwen3");
/// model.adapter = Some("tests/fixtures/qwen3/adapter".into());
/// let exported = trainer::export(&ExportConfig::new(model, folder.path()), |event| eprintln!("{event}"))?;
/// assert!(exported.output_dir.join("model.safetensors").exists());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn export(config: &ExportConfig, mut on_event: impl FnMut(Event)) -> Result<Exported> {
    run(config, &mut on_event)
}

fn run(config: &ExportConfig, events: Events<'_>) -> Result<Exported> {
    let format = config.validate()?;
    format.check(&config.output_dir)?;
    let mut source = Source::open(&config.model, events)?;
    if !is_quantization_known(config, &source) {
        // A guess of NF4 would put its error into weights that may never have had it.
        source.quantization = Quantization::None;
        if config.model.adapter.is_some() && !config.adapter_only {
            let notice = "the adapter does not say how its base was held, so the checkpoint is taken as it is; \
                          if it was trained with QLoRA, add --quantization nf4";
            events(Event::Notice(notice.into()));
        }
    }
    let comparison =
        (!config.dataset.is_empty()).then(|| Comparison::new(config, &source, events)).transpose()?;

    let folder = source.weights(events)?;
    let mut export = Export::new(&folder, &source.tokenizer, format);
    export.adapter = config.model.adapter.as_deref();
    export.quantization = load_options(&config.model, source.quantization, Precision::F32).quantization;
    export.base = config.base.map(|base| match base {
        MergeBase::Dequantized => Base::Dequantized,
        MergeBase::Original => Base::Original,
    });
    export.system_prompt = source.system_prompt.as_deref();
    // Not the whole path, which would travel with the file.
    export.name = Path::new(&source.name).file_name().and_then(|name| name.to_str()).unwrap_or(export.name);
    export.dtype = config.model.dtype.map(Precision::dtype);
    export.max_shard_bytes = config.max_shard_size.map_or(export.max_shard_bytes, |size| size.0);
    let written = export.write(&config.output_dir, |done, total| {
        events(Event::Progress { phase: Phase::Exporting, done: done as u64, total: total as u64 });
    })?;

    written.warnings.into_iter().for_each(|warning| events(Event::Warning(warning)));
    if let Some(kept) = written.drift.and_then(|drift| drift.change_kept).filter(|kept| *kept < ENOUGH_KEPT) {
        let other_base = match source.quantization {
            Quantization::None => "",
            _ => "--base original with the unquantised --model, ",
        };
        events(Event::Warning(format!(
            "rounding kept only {:.0}% of the adapter's change; try {other_base}a finer type, \
             or serving the adapter unmerged",
            100.0 * kept
        )));
    }
    let output_drift = comparison.map(|comparison| comparison.run(config, source, events)).transpose();
    let output_drift = output_drift.inspect_err(|_| {
        events(Event::Notice(format!("the export is whole, in {}", config.output_dir.display())));
    })?;
    let (files, bytes, drift) = (written.files, written.bytes, written.drift);
    Ok(Exported { output_dir: config.output_dir.clone(), files, bytes, drift, output_drift })
}

/// To ask for the dequantised base is to say that there was one.
fn is_quantization_known(config: &ExportConfig, source: &Source) -> bool {
    config.model.quantization.or(source.trained_quantization).is_some()
        || config.base == Some(MergeBase::Dequantized)
}
