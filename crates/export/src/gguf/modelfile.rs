//! Ollama's Modelfile. Its templates are Go's, so one is worked out from what the Jinja template renders.

use std::path::{Path, PathBuf};

use chat_data::{ChatTokenizer, Message, SpecialTokens};

use crate::config::read_json;
use crate::job::Job;
use crate::staging::require_free;
use crate::{GgufType, Result};

/// Stands for a turn's text.
const MARK: &str = "qzqzq";
/// The sampling settings that transformers and Ollama name alike.
const SAMPLING: [&str; 4] = ["temperature", "top_k", "top_p", "min_p"];

/// A name that is free in `folder`, which files of several types can share.
pub(super) fn name(folder: &Path, kind: GgufType) -> Result<String> {
    let if_free = |name: String| require_free(&folder.join(&name)).map(|()| name);
    if_free("Modelfile".into()).or_else(|_| if_free(format!("Modelfile-{}", kind.label().0)))
}

fn first_line(kind: GgufType) -> String {
    format!("FROM ./{}", kind.file_name("model"))
}

/// Refuses a folder with the Modelfile of an earlier export, whose prompt would be put before the new weights.
pub(crate) fn require_none_for(folder: &Path, kind: GgufType) -> Result<()> {
    let paths = folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let is_stale = |path: &PathBuf| {
        path.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(b"Modelfile"))
            && std::fs::read_to_string(path)
                .is_ok_and(|text| text.lines().any(|line| line.trim() == first_line(kind)))
    };
    paths.filter(is_stale).try_for_each(|path| require_free(&path))
}

pub(super) fn write(job: &mut Job<'_>, name: &str, kind: GgufType, stops: &[String]) -> Result<()> {
    let mut lines = vec![first_line(kind)];
    match if job.export.is_plain { Some("{{ .Prompt }}".into()) } else { template(job.export.tokenizer) } {
        Some(template) => lines.push(format!(r#"TEMPLATE """{template}""""#)),
        None => job
            .warnings
            .push("the chat template has no simple Go form, so the Modelfile leaves it to Ollama".into()),
    }
    // A Modelfile has no escapes.
    match job.export.system_prompt.filter(|_| !job.export.is_plain) {
        Some(text) if !text.contains(r#"""""#) && !text.starts_with('"') => {
            lines.push(format!(r#"SYSTEM """{text}""""#))
        }
        Some(_) => job
            .warnings
            .push("a Modelfile cannot quote the system prompt, so give it to Ollama in each chat".into()),
        None => {}
    }
    let is_quotable = |text: &&String| !text.contains(|c: char| c == '"' || c.is_control());
    lines.extend(stops.iter().filter(is_quotable).map(|text| format!(r#"PARAMETER stop "{text}""#)));
    let generation = job.export.model.join("generation_config.json");
    if generation.exists() {
        let settings = read_json(&generation)?;
        let stated = SAMPLING.iter().filter(|key| settings[key].is_number());
        lines.extend(stated.map(|key| format!("PARAMETER {key} {}", settings[key])));
    }
    job.staging.write(name, lines.join("\n") + "\n")
}

/// What the template puts around the turns of a chat with these `roles`, up to the answer.
fn frame(tokenizer: &ChatTokenizer, roles: &[&str]) -> Option<Vec<String>> {
    let chat: Vec<_> = roles
        .iter()
        .enumerate()
        .map(|(turn, role)| Message::new(role, format!("{MARK}{}", "x".repeat(turn + 1))))
        .collect();
    let (ids, opening) = (tokenizer.prompt(&chat).ok()?, tokenizer.encode("").ok()?);
    // Ollama adds BOS itself.
    let text = tokenizer.decode(ids.strip_prefix(&opening[..]).unwrap_or(&ids), SpecialTokens::Keep).ok()?;
    let (mut pieces, mut rest) = (Vec::new(), text.as_str());
    for message in &chat {
        let (before, after) =
            rest.split_once(message.content()).filter(|(before, _)| !before.contains(MARK))?;
        pieces.push(before.to_owned());
        rest = after;
    }
    pieces.push(rest.to_owned());
    Some(pieces).filter(|_| !rest.contains(MARK))
}

/// There is one only if the text between two turns depends on nothing but their roles.
fn template(tokenizer: &ChatTokenizer) -> Option<String> {
    let [bare, prompt] = frame(tokenizer, &["user"])?.try_into().ok()?;
    let long = frame(tokenizer, &["system", "user", "assistant", "user", "assistant", "user"])?;
    let [opening, after_system, after_user, after_answer, ..] = &long[..] else { return None };
    let expected = [after_user, after_answer, &prompt];
    if !long[4..].iter().eq(expected) || frame(tokenizer, &["system", "user"])?[..2] != long[..2] {
        return None;
    }
    let [bare, prompt, opening, after_system, after_user, after_answer] =
        [&bare, &prompt, opening, after_system, after_user, after_answer].map(|text| literal(text));
    let parts = [
        "{{ if .System }}",
        &opening,
        "{{ .System }}",
        &after_system,
        "{{ else }}",
        &bare,
        "{{ end }}",
        "{{ range $turn, $_ := .Messages }}{{ $last := eq (len (slice $.Messages $turn)) 1 }}",
        r#"{{ if eq .Role "user" }}{{ .Content }}{{ if $last }}"#,
        &prompt,
        "{{ else }}",
        &after_user,
        "{{ end }}",
        r#"{{ else if eq .Role "assistant" }}{{ .Content }}{{ if not $last }}"#,
        &after_answer,
        "{{ end }}{{ end }}{{ end }}",
    ];
    Some(parts.concat())
}

/// Text that neither Go's templates nor the Modelfile's quotes take for their own.
fn literal(text: &str) -> String {
    let escape = |c: char| {
        let is_plain = !matches!(c, '{' | '"') && (c == '\n' || !c.is_control());
        if is_plain { c.to_string() } else { format!(r#"{{{{ "\u{:04x}" }}}}"#, u32::from(c)) }
    };
    text.chars().map(escape).collect()
}

#[cfg(test)]
mod tests {
    #[test]
    fn braces_and_quotes_stay_text() {
        assert_eq!(super::literal("a{\"\n}é"), "a{{ \"\\u007b\" }}{{ \"\\u0022\" }}\n}é");
    }
}
