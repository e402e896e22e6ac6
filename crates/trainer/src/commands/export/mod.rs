//! Writing a model for other programs.

mod drift;
mod samples;

use std::fmt;
use std::path::{Path, PathBuf};

use export::{Base, Export, Format, Progress};
use serde::Serialize;

use crate::config::spelling;
use crate::inputs::{MergedRecord, ModelSource};
use crate::text::size;
use crate::{
    DeviceChoice, Error, Event, Events, ExportConfig, ExportFormat, MergeBase, Phase, Precision,
    Quantization, Result,
};
use drift::Comparison;
pub use drift::OutputDrift;
pub use export::{Drift, Fidelity};
use samples::Samples;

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
    /// The weights that the adapter was merged into, if it was trained on quantised ones.
    pub base: Option<MergeBase>,
    /// How its answers compare with the trained model's, unless it is that model in floats.
    pub fidelity: Option<Fidelity>,
    /// How far its layers are from the adapter's own.
    pub drift: Option<Drift>,
    /// How far its predictions are, if there was a dataset and it is a folder for transformers.
    pub output_drift: Option<OutputDrift>,
}

impl fmt::Display for Exported {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let is_gguf = |file: &&PathBuf| file.extension().is_some_and(|extension| extension == "gguf");
        let place = self.files.iter().find(is_gguf).unwrap_or(&self.output_dir);
        write!(formatter, "wrote {} ({})", place.display(), size(self.bytes))?;
        if let Some(base) = &self.base {
            write!(formatter, ", merged into the {} weights", spelling(base))?;
        }
        self.fidelity.iter().try_for_each(|fidelity| write!(formatter, "\nit {fidelity}"))?;
        self.output_drift.iter().try_for_each(|drift| write!(formatter, "\ndrift: {drift}"))
    }
}

/// Merges an adapter into its model, and writes the result for transformers or llama.cpp.
///
/// ```
/// use trainer::{ExportConfig, ModelOptions};
///
/// # let folder = tempfile::tempdir()?;
/// let mut model = ModelOptions::new("../test-support/fixtures/qwen3");
/// model.adapter = Some("../test-support/fixtures/qwen3/adapter".into());
/// let exported = trainer::export(&ExportConfig::new(model, folder.path()), |event| eprintln!("{event}"))?;
/// assert!(exported.output_dir.join("model.safetensors").exists());
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn export(config: &ExportConfig, mut on_event: impl FnMut(Event)) -> Result<Exported> {
    run(config, &mut on_event)
}

fn run(config: &ExportConfig, events: Events<'_>) -> Result<Exported> {
    config.validate()?;
    let mut source = ModelSource::open(&config.model, events)?;
    let format = config.format_for(&source.config);
    format.check(&config.output_dir)?;
    if config.gguf_type == Some(crate::GgufType::F16) && source.config.overflows_f16 {
        let warning =
            "in f16, llama.cpp can overflow on this model and answer nonsense; leave out --gguf-type";
        events(Event::Warning(warning.into()));
    }
    if !is_quantization_known(config, &source) {
        // A guess of NF4 would put its error into weights that may never have had it.
        source.quantization = Quantization::None;
        if config.model.adapter.is_some() && !config.adapter_only {
            let notice = "the adapter does not say how its base was held, so the checkpoint is taken as it is; \
                          if it was trained with QLoRA, add --quantization nf4";
            events(Event::Notice(notice.into()));
        }
    }
    let folder = source.weights(events)?;
    let samples = if is_measured(config, format, &source, &folder)? {
        Samples::gather(config, &source, events)?
    } else {
        Samples::default()
    };
    let compares = !config.dataset.is_empty() && config.format != ExportFormat::Gguf;
    let comparison = compares.then(|| Comparison::new(config, &source, events)).transpose()?;

    let mut export = Export::new(&folder, &source.tokenizer, format);
    export.adapter = config.model.adapter.as_deref();
    export.quantization = source.quantization.for_loader();
    export.base = config.base.map(|base| match base {
        MergeBase::Dequantized => Base::Dequantized,
        MergeBase::Original => Base::Original,
    });
    export.system_prompt = source.system_prompt.as_deref();
    if config.model.adapter.is_some() {
        export.settings =
            MergedRecord { rows: source.rows.clone(), turn_end: source.turn_end.clone() }.settings();
    }
    let continues_prompts = source.rows.as_ref().is_some_and(|rows| rows.plain && rows.prompted);
    export.is_plain = continues_prompts && config.model.template.chat_template.is_none();
    // Not the whole path, which would travel with the file.
    export.name = Path::new(&source.name).file_name().and_then(|name| name.to_str()).unwrap_or(export.name);
    export.dtype = config.model.dtype.map(Precision::dtype);
    export.max_shard_bytes = config.max_shard_size.map_or(export.max_shard_bytes, |size| size.0);
    (export.calibration, export.test) = (&samples.calibration, &samples.test);
    export.min_kept = config.min_kept.unwrap_or(export.min_kept);
    let written = export.write(&config.output_dir, |progress| {
        let (phase, done, total) = match progress {
            Progress::Measuring { done, total } => (Phase::Measuring, done, total),
            Progress::Writing { done, total } => (Phase::Exporting, done, total),
        };
        events(Event::Progress { phase, done: done as u64, total: total as u64 });
    })?;

    written.warnings.into_iter().for_each(|warning| events(Event::Warning(warning)));
    let output_drift = comparison.map(|comparison| comparison.run(config, source, events)).transpose();
    let output_drift = output_drift.inspect_err(|_| {
        events(Event::Notice(format!("the export is whole, in {}", config.output_dir.display())));
    })?;
    let (files, bytes, drift, fidelity) = (written.files, written.bytes, written.drift, written.fidelity);
    let base = written
        .base
        .map(|base| if base == Base::Original { MergeBase::Original } else { MergeBase::Dequantized });
    Ok(Exported { output_dir: config.output_dir.clone(), files, bytes, base, fidelity, drift, output_drift })
}

/// Floats on the base of training are the trained model, and a bare model has no fine-tune to lose.
fn is_measured(config: &ExportConfig, format: Format, source: &ModelSource, folder: &Path) -> Result<bool> {
    let may_differ = format.is_quantized() || config.base == Some(MergeBase::Original);
    let is_measured = !config.dataset.is_empty()
        || may_differ
            && (config.model.adapter.is_some()
                || source.config.is_merged
                || models::lies_on_nf4_grid(folder)?);
    let idle = [
        ("min-kept", config.min_kept.is_some()),
        ("device", !matches!(config.model.device, DeviceChoice::Auto | DeviceChoice::Cpu)),
    ];
    match idle.into_iter().find(|(_, is_given)| *is_given && !is_measured) {
        Some((option, _)) => {
            Err(Error::option(option, "this export runs no model; leave it out, or add --dataset"))
        }
        None => Ok(is_measured),
    }
}

/// To ask for the dequantised base is to say that there was one.
fn is_quantization_known(config: &ExportConfig, source: &ModelSource) -> bool {
    config.model.quantization.or(source.trained_quantization).is_some()
        || config.base == Some(MergeBase::Dequantized)
}
