//! Files for llama.cpp and Ollama.

mod adapter;
mod file;
mod modelfile;
mod recipe;
mod settings;
mod tensors;
mod vocabulary;

use crate::choice::Target;
use crate::job::Job;
use crate::{Fidelity, GgufType, Progress, Result};
pub(crate) use adapter::write_adapter;
use file::Writer;
pub(crate) use modelfile::require_none_for;
use tensors::GgufMatrix;

/// The edition of ggml's block layouts.
const QUANTIZATION_VERSION: u32 = 2;

fn targets(matrices: &[GgufMatrix]) -> Vec<Target> {
    // The experts' gate and up are two tensors of one layer, and are rounded alike.
    let layers = matrices.chunk_by(|a, b| a.layer == b.layer);
    layers.map(|own| Target::Rows(own[0].entry.encoding, own[0].order.columns.clone())).collect()
}

pub(crate) fn write_model(job: &mut Job<'_>, kind: GgufType) -> Result<Option<Fidelity>> {
    let modelfile = modelfile::name(&job.staging.folder, kind)?;
    let model = &job.weights.config.model.gguf;
    let mut metadata = settings::general(model, "model", job.export.name)?;
    metadata.set("general.file_type", kind.label().1);
    metadata.set("general.quantization_version", QUANTIZATION_VERSION);
    settings::add_architecture(model, &mut metadata);
    job.warnings.extend_from_slice(&model.warnings);

    let mut matrices = tensors::matrices(&job.weights.layers);
    for tensor in &mut matrices {
        tensor.entry.encoding = kind.encoding(tensor, &job.weights);
    }
    let vectors = tensors::vectors(&mut job.weights)?;
    if job.weights.others.iter().any(|name| models::is_auxiliary(name)) {
        job.warnings
            .push("the GGUF file holds the text model, without vision or multi-token prediction".into());
    }
    let stops = vocabulary::describe(job, &mut metadata)?;
    // This is the slow part, so all that can be refused comes first.
    let fidelity = job.choose(&targets(&matrices))?;

    let listed: Vec<_> =
        vectors.iter().map(|(entry, _)| entry).chain(matrices.iter().map(|tensor| &tensor.entry)).collect();
    let mut writer = Writer::create(job.staging.add(&kind.file_name("model")), metadata, &listed)?;
    vectors.into_iter().try_for_each(|(entry, values)| writer.write_whole(&entry, values))?;
    for (done, tensor) in (1..).zip(&matrices) {
        for copy in 0..job.weights.layers[tensor.layer].copies() {
            let matrix = job.weights.matrix(tensor.layer, copy)?;
            let sums =
                matrix.write(&tensor.order, tensor.entry.encoding, &mut |bytes| writer.append(bytes))?;
            job.weights.count(tensor.layer, sums);
        }
        writer.end_tensor(&tensor.entry)?;
        (job.on_progress)(Progress::Writing { done, total: matrices.len() });
    }
    writer.finish()?;
    modelfile::write(job, &modelfile, kind, &stops)?;
    Ok(fidelity)
}
