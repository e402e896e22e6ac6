//! Files for llama.cpp and Ollama.

mod adapter;
mod architecture;
mod file;
mod modelfile;
mod recipe;
mod tensors;
mod vocabulary;

use kernels::cpu::Isa;

use crate::checkpoint::is_aside;
use crate::choice::Target;
use crate::encoding::Encoding;
use crate::weights::Weights;
use crate::{Error, Fidelity, GgufType, Job, Progress, Result};
pub(crate) use adapter::write_adapter;
use architecture::Architecture;
use file::{Entry, Metadata, Writer};
pub(crate) use modelfile::require_none_for;

/// The edition of ggml's block layouts.
const QUANTIZATION_VERSION: u32 = 2;

pub(crate) fn targets(weights: &Weights, kind: GgufType) -> Result<Vec<Target>> {
    let mut plans = tensors::matrices(&Architecture::new(&weights.config)?, &weights.layers);
    // The experts' gate and up are two tensors of one layer, and are rounded alike.
    plans.dedup_by_key(|plan| plan.layer);
    Ok(plans
        .into_iter()
        .map(|plan| Target::Rows(kind.encoding(&plan, weights), plan.order.columns))
        .collect())
}

pub(crate) fn write_model(job: &mut Job<'_>, kind: GgufType) -> Result<Option<Fidelity>> {
    let modelfile = modelfile::name(&job.staging.folder, kind)?;
    let (architecture, mut metadata) = (Architecture::new(&job.weights.config)?, Metadata::default());
    metadata.set("general.architecture", architecture.name);
    metadata.set("general.type", "model");
    metadata.set("general.name", job.export.name);
    metadata.set("general.file_type", kind.label().1);
    metadata.set("general.quantization_version", QUANTIZATION_VERSION);
    architecture.describe(&mut metadata, &mut job.warnings)?;

    let mut matrices = tensors::matrices(&architecture, &job.weights.layers);
    for plan in &mut matrices {
        plan.entry.encoding = kind.encoding(plan, &job.weights);
    }
    let mut vectors = Vec::new();
    vectors.extend(architecture.rope_divisors().map(|values| {
        (
            Entry { name: "rope_freqs.weight".into(), shape: vec![values.len()], encoding: Encoding::F32 },
            values,
        )
    }));
    for plan in tensors::vectors(&architecture, &job.weights, &matrices)? {
        let values: Vec<f32> = job.weights.checkpoint.read(&plan.source)?.iter().map(plan.convert).collect();
        vectors.push((plan.entry, plan.order.select(&values, values.len() / plan.order.rows.len())));
    }
    if job.weights.others.iter().any(|name| is_aside(name)) {
        job.warnings
            .push("the GGUF file holds the text model, without vision or multi-token prediction".into());
    }
    let stops = vocabulary::describe(job, &mut metadata)?;
    // This is the slow part, so all that can be refused comes first.
    let fidelity = job.choose()?;

    let listed: Vec<_> =
        vectors.iter().map(|(entry, _)| entry).chain(matrices.iter().map(|plan| &plan.entry)).collect();
    let mut writer = Writer::create(job.staging.add(&kind.file_name("model")), metadata, &listed)?;
    vectors.into_iter().try_for_each(|(entry, values)| write_values(&mut writer, &entry, values))?;
    for (done, plan) in (1..).zip(&matrices) {
        for copy in 0..job.weights.layers[plan.layer].copies() {
            let matrix = job.weights.matrix(plan.layer, copy)?;
            let sums = matrix.write(&plan.order, plan.entry.encoding, &mut |bytes| writer.append(bytes))?;
            job.weights.count(plan.layer, sums);
        }
        writer.end_tensor(&plan.entry)?;
        (job.on_progress)(Progress::Writing { done, total: matrices.len() });
    }
    writer.finish()?;
    modelfile::write(job, &modelfile, kind, &stops)?;
    Ok(fidelity)
}

/// Writes a whole tensor that is small enough to hold.
fn write_values(writer: &mut Writer, entry: &Entry, mut values: Vec<f32>) -> Result<()> {
    let (mut bytes, name) = (Vec::new(), entry.name.clone());
    if !values.iter().all(|value| value.is_finite()) {
        return Err(Error::NotFinite { name });
    }
    entry.encoding.encode(Isa::current(), &mut values, None, &mut bytes);
    if values.iter().any(|value| value.is_infinite()) {
        return Err(Error::Overflow { name });
    }
    writer.append(&bytes)?;
    writer.end_tensor(entry)
}
