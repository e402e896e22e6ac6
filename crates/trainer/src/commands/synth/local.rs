//! A teacher on temper's own sampler.

use std::path::Path;
use std::time::Duration;

use serde_json::{Map, Value};
use synth::{Failure, Outcome, Reply, Request, Stage, Teacher};

use crate::event::Events;
use crate::{Event, Finish, Message, ModelOptions, Prompt, Result, Sampling, Trainer};

/// Answers the requests that are open as one batch.
pub(super) struct LocalTeacher {
    writer: LocalModel,
    judge: Option<LocalModel>,
    open: Vec<Draft>,
}

/// An open request, and its reply so far.
struct Draft {
    ticket: u64,
    request: Request,
    reply: Reply,
}

struct LocalModel {
    trainer: Trainer,
    name: String,
    /// A reply cannot be begun for a model that thinks first.
    thinks: bool,
}

impl Draft {
    /// Begins a field that the reply left out, and says whether there was one.
    fn reopen(&mut self) -> bool {
        let schema = self.request.schema.as_ref().filter(|_| !self.reply.is_cut_off);
        let Some(text) = schema.and_then(|schema| reopened(&self.reply.text, schema)) else { return false };
        self.reply.text = text;
        true
    }
}

impl LocalTeacher {
    pub fn load(options: &ModelOptions, judge: Option<&str>, events: Events<'_>) -> Result<Self> {
        let writer = LocalModel::load(options.clone(), events)?;
        let ModelOptions { device, dtype, quantization, local_files_only, .. } = *options;
        let load = |name| {
            let options =
                ModelOptions { device, dtype, quantization, local_files_only, ..ModelOptions::new(name) };
            LocalModel::load(options, events)
        };
        Ok(Self { writer, judge: judge.map(load).transpose()?, open: Vec::new() })
    }

    fn model(&self, stage: Stage) -> &LocalModel {
        self.judge.as_ref().filter(|_| stage == Stage::Judge).unwrap_or(&self.writer)
    }
}

impl Teacher for LocalTeacher {
    fn name(&self, stage: Stage) -> &str {
        &self.model(stage).name
    }

    fn start(&mut self, ticket: u64, request: &Request) {
        let model = self.model(request.stage);
        let opening = request.schema.as_ref().filter(|_| !model.thinks).and_then(opening);
        let reply = Reply::new(&model.name, opening.unwrap_or_default());
        self.open.push(Draft { ticket, request: request.clone(), reply });
    }

    /// A batch has one model and one temperature, so requests unlike the oldest wait for the next.
    fn collect(&mut self, _patience: Duration) -> Vec<(u64, Outcome)> {
        let kind = |draft: &Draft| (draft.request.stage == Stage::Judge, draft.request.temperature);
        let Some(oldest) = self.open.first().map(kind) else { return Vec::new() };
        let mut batch: Vec<_> = self.open.extract_if(.., |draft| kind(draft) == oldest).collect();
        let model = self.model(batch[0].request.stage);
        if let Err(fault) = model.go_on(&mut batch) {
            return batch
                .iter()
                .map(|draft| (draft.ticket, Err(Failure::Fatal(fault.to_string()))))
                .collect();
        }
        if !model.thinks {
            self.open.extend(batch.extract_if(.., Draft::reopen));
        }
        batch.into_iter().map(|draft| (draft.ticket, Ok(draft.reply))).collect()
    }
}

impl LocalModel {
    fn load(mut options: ModelOptions, events: Events<'_>) -> Result<Self> {
        let is_ours = options.template.enable_thinking.is_none();
        let thinks = *options.template.enable_thinking.get_or_insert(false);
        let trainer = Trainer::load(&options, |event| match event {
            Event::Notice(text) if is_ours && text.contains("enable_thinking") => {}
            event => events(event),
        })?;
        // Records get shared, so a folder is named without the path to it.
        let short = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let base = &trainer.source.name;
        let mut name = if Path::new(base).is_absolute() { short(Path::new(base)) } else { base.clone() };
        name.extend(options.adapter.map(|adapter| format!(" + {}", short(&adapter))));
        Ok(Self { trainer, name, thinks })
    }

    /// Writes on from where each reply stands.
    fn go_on(&self, drafts: &mut [Draft]) -> Result<()> {
        let tokenizer = self.trainer.tokenizer();
        let mut prompts = Vec::new();
        for Draft { request, reply, .. } in &*drafts {
            let system = request.system.iter().map(Message::system);
            let chat: Vec<_> = system.chain([Message::user(&request.prompt)]).collect();
            // Some templates refuse a system turn.
            let tokens = tokenizer
                .prompt(&chat)
                .or_else(|_| tokenizer.prompt(&[Message::user(request.as_one_turn())]))?;
            prompts.push(Prompt::new([tokens, tokenizer.encode(&reply.text)?].concat(), request.seed));
        }

        let Request { temperature, max_tokens, .. } = drafts[0].request;
        let mut sampling = Sampling::greedy(max_tokens);
        if temperature >= 1e-4 {
            // Cutting the tail keeps a small model from wandering off.
            (sampling.temperature, sampling.min_p) = (Some(temperature), 0.05);
        }

        let completions = self.trainer.sample(&prompts, &sampling)?.into_iter().flatten();
        for ((Draft { reply, .. }, prompt), completion) in drafts.iter_mut().zip(&prompts).zip(completions) {
            reply.text += &completion.text;
            reply.is_cut_off = completion.finish == Finish::Length;
            reply.prompt_tokens += prompt.tokens.len() as u64;
            reply.completion_tokens += completion.tokens.len() as u64;
        }
        Ok(())
    }
}

/// A field up to its value.
fn field_start((name, field): (&String, &Value)) -> String {
    let value = match field["type"].as_str() {
        Some("string") => " \"",
        Some("array") => " [\"",
        _ => "",
    };
    format!("\"{name}\":{value}")
}

/// The sampler cannot be held to a schema, so the reply is begun for it.
fn opening(schema: &Value) -> Option<String> {
    Some(format!("{{{}", field_start(schema["properties"].as_object()?.iter().next()?)))
}

/// If `text` closed its object too soon, the same with the next field begun.
fn reopened(text: &str, schema: &Value) -> Option<String> {
    let written: Map<String, Value> = serde_json::from_str(text).ok()?;
    let missing = schema["properties"].as_object()?.iter().find(|(name, _)| !written.contains_key(*name))?;
    Some(format!("{}, {}", text.trim_end().strip_suffix('}')?.trim_end(), field_start(missing)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_is_begun_and_so_is_a_field_that_it_left_out() {
        let schema =
            serde_json::json!({"properties": {"reason": {"type": "string"}, "score": {"type": "integer"}}});
        assert_eq!(opening(&schema).unwrap(), r#"{"reason": ""#);
        assert_eq!(
            reopened("{\"reason\": \"Good.\"\n}\n", &schema).unwrap(),
            r#"{"reason": "Good.", "score":"#
        );
        for text in [r#"{"reason": "Good.", "score": 3}"#, r#"{"reason": "Good."#] {
            assert_eq!(reopened(text, &schema), None, "{text}");
        }
    }
}
