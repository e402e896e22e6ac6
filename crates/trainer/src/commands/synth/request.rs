//! What a config asks of the teacher.

use std::ffi::OsStr;
use std::path::PathBuf;

use chat_data::Task;
use synth::{Address, Kind};

use crate::config::{changed_options, require};
use crate::{Error, ModelOptions, Result, SynthConfig, SyntheticOptions, TeacherOptions, TrainConfig};

/// The records that a smoke run makes. They count towards the real run's.
const SMOKE_RECORDS: usize = 8;

impl SynthConfig {
    pub(super) fn validate(&self) -> Result<()> {
        let TeacherOptions { teacher_url, teacher_key_env, teacher_timeout, .. } = &self.teacher;
        self.options().validate()?;
        teacher_url.iter().try_for_each(Address::validate)?;
        let is_timeout = *teacher_timeout > 0.0 && *teacher_timeout <= 86_400.0;
        require(is_timeout, "teacher-timeout", teacher_timeout, "above 0 and at most 86400")?;
        // Not quoted, since it may be the key itself.
        let is_name = |name: &str| {
            name.starts_with(|c: char| c.is_ascii_uppercase())
                && name.chars().all(|c| c.is_ascii_uppercase() || c.is_ascii_digit() || c == '_')
        };
        if !teacher_key_env.as_deref().is_none_or(is_name) {
            let cause = "give the name of a variable, in capitals, and not the key itself";
            return Err(Error::option("teacher-key-env", cause));
        }
        if self.teacher_model.is_some() && self.model.model.is_some() {
            return Err(Error::option("teacher-model", "--model names the teacher too; give one"));
        }
        let path = self.path();
        let is_misnamed = |ending: &OsStr| {
            ["csv", "tsv", "parquet", "gz"].iter().any(|other| ending.eq_ignore_ascii_case(other))
        };
        if path.to_str().is_none() || path.extension().is_none_or(is_misnamed) {
            let cause = "the records are JSON lines; give a UTF-8 name that ends in .jsonl";
            return Err(Error::Setting(format!("{}: {cause}", path.display())));
        }
        Ok(())
    }

    pub(super) fn path(&self) -> PathBuf {
        self.output.clone().unwrap_or_else(|| self.options().file_name())
    }

    pub(super) fn options(&self) -> synth::Options {
        let teacher = &self.teacher;
        let mut options = synth::Options::new(teacher.task.clone().unwrap_or_default(), self.num_records);
        options.kind = match self.method.task() {
            Task::Preference | Task::Labelled => Kind::Dpo,
            Task::Prompts => Kind::Grpo,
            _ => Kind::Sft,
        };
        (options.reasoning, options.seed) = (teacher.reasoning, self.seed);
        (options.min_quality_score, options.max_similarity) =
            (teacher.min_quality_score, teacher.max_similarity);
        (options.temperature, options.max_tokens) = (teacher.teacher_temperature, teacher.teacher_max_tokens);
        (options.concurrency, options.retries) = (teacher.teacher_concurrency, teacher.teacher_retries);
        options.max_calls = teacher.max_calls;
        options
    }

    /// The options that were given and that this kind of teacher has no use for.
    pub(super) fn idle_options(&self) -> Vec<String> {
        if self.teacher.teacher_url.is_some() {
            return changed_options(&ModelOptions { model: None, ..self.model.clone() });
        }
        let for_endpoints = ["teacher-key-env", "teacher-timeout", "teacher-retries"];
        changed_options(&self.teacher).into_iter().filter(|name| for_endpoints.contains(&&**name)).collect()
    }
}

impl SyntheticOptions {
    pub(crate) fn validate(&self, config: &TrainConfig) -> Result<()> {
        if let Some(synth) = self.request(config) {
            return synth.validate();
        }
        if self.teacher.task.is_some() && config.dataset.is_empty() {
            return Err(Error::option("task", "it needs --use-agentic, which makes data for it"));
        }
        Ok(())
    }

    /// What the run `config` needs made, if anything.
    pub(super) fn request(&self, config: &TrainConfig) -> Option<SynthConfig> {
        let ModelOptions { device, dtype, quantization, local_files_only, .. } = config.model;
        let local = ModelOptions { device, dtype, quantization, local_files_only, ..ModelOptions::default() };
        self.use_agentic.then(|| SynthConfig {
            method: config.method,
            num_records: self.num_synthetic.min(if config.smoke { SMOKE_RECORDS } else { usize::MAX }),
            output: self.synthetic_path.clone(),
            seed: config.data_seed(),
            teacher_model: config.objective.distill.teacher_model.clone(),
            teacher: self.teacher.clone(),
            model: if self.teacher.teacher_url.is_none() { local } else { ModelOptions::default() },
        })
    }
}
