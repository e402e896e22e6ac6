//! What distillation's options mean.

use std::path::{Path, PathBuf};

use engine::Divergence;

use crate::config::require;
use crate::{Error, MethodOptions, ModelOptions, Quantization, Result, Sampling, TrainConfig};

pub(super) fn divergence(options: &MethodOptions) -> Divergence {
    Divergence { beta: options.beta.unwrap_or(0.0) as f32, temperature: options.distill.distill_temperature }
}

pub(super) fn sampling(options: &MethodOptions) -> Sampling {
    let mut sampling = options.sampling.clone();
    sampling.temperature.get_or_insert(1.0);
    sampling
}

pub(super) fn validate(options: &MethodOptions) -> Result<()> {
    let (own, beta) = (&options.distill, options.beta.unwrap_or(0.0));
    require((0.0..=1.0).contains(&beta), "beta", beta, "from 0, the forward KL, to 1, the reverse KL")?;
    require((0.0..=1.0).contains(&own.lmbda), "lmbda", own.lmbda, "from 0 to 1")?;
    let temperature = own.distill_temperature;
    require((0.01..=100.0).contains(&temperature), "distill-temperature", temperature, "from 0.01 to 100")?;
    let has =
        |file| own.teacher_model.as_ref().is_some_and(|name| std::path::Path::new(name).join(file).exists());
    if has("adapter_config.json") && !has("config.json") {
        return Err(Error::option("teacher-model", "is an adapter; give it as --teacher-adapter"));
    }
    if own.teacher_model.is_none() && own.teacher_adapter.is_none() {
        let cause = "is needed; give a folder or a Hub name, or an adapter for --model as --teacher-adapter";
        return Err(Error::option("teacher-model", cause));
    }
    let has =
        |file| own.teacher_model.as_ref().is_some_and(|name| std::path::Path::new(name).join(file).exists());
    if has("adapter_config.json") && !has("config.json") {
        return Err(Error::option("teacher-model", "is an adapter; give it as --teacher-adapter"));
    }
    if own.teacher_model.is_none() && own.teacher_model_revision.is_some() {
        return Err(Error::option("teacher-model-revision", "needs --teacher-model"));
    }
    Ok(sampling(options).validate()?)
}

/// A model's name as an adapter records it: a Hub name, or an absolute path.
fn canonical(name: &str) -> PathBuf {
    Path::new(name).canonicalize().unwrap_or_else(|_| name.into())
}

/// Whether the teacher is the student's base, which is then held once.
pub(super) fn shares_base(config: &TrainConfig) -> bool {
    let (own, student) = (&config.objective.distill, &config.model);
    let names_student = own.teacher_model.as_deref().is_none_or(|name| {
        Some(canonical(name)) == student.model.as_deref().map(canonical)
            && (own.teacher_model_revision.is_none() || own.teacher_model_revision == student.revision)
    });
    names_student
        && own.teacher_quantization.is_none_or(|asked| asked == student.quantization.unwrap_or_default())
}

/// The teacher as a model of its own.
pub(super) fn teacher(config: &TrainConfig) -> ModelOptions {
    let (own, student) = (&config.objective.distill, &config.model);
    let ModelOptions {
        device,
        dtype,
        local_files_only,
        allow_other_base,
        offload_embeddings,
        mlp_chunk_tokens,
        ..
    } = *student;
    let (model, revision) = match &own.teacher_model {
        Some(name) => (Some(name.clone()), own.teacher_model_revision.clone()),
        None => (student.model.clone(), student.revision.clone()),
    };
    ModelOptions {
        model,
        revision,
        adapter: own.teacher_adapter.clone(),
        // NF4 is left to the loader, which spares a merged model from it.
        quantization: own
            .teacher_quantization
            .or(student.quantization.filter(|form| *form != Quantization::Nf4)),
        device,
        dtype,
        local_files_only,
        allow_other_base,
        offload_embeddings,
        mlp_chunk_tokens,
        ..ModelOptions::default()
    }
}
