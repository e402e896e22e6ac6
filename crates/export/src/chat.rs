//! The tokenizer's files, with a template that prompts the model as training did.

use std::fs;

use serde_json::{Map, Value, json};

use crate::job::Job;
use crate::{Error, Result};

pub(crate) const TOKENIZER: &str = "tokenizer.json";
pub(crate) const TOKENIZER_CONFIG: &str = "tokenizer_config.json";
/// The usual template, and one for chats with tools, which few models have.
pub(crate) const TEMPLATES: [&str; 2] = ["chat_template.jinja", "additional_chat_templates/tool_use.jinja"];

/// A Jinja expression for `value`. JSON is one, but for its null.
fn literal(value: &Value) -> String {
    match value {
        Value::Null => "none".into(),
        Value::Array(items) => format!("[{}]", items.iter().map(literal).collect::<Vec<_>>().join(", ")),
        Value::Object(fields) => {
            let fields = fields.iter().map(|(key, value)| format!("{}: {}", json!(key), literal(value)));
            format!("{{ {} }}", fields.collect::<Vec<_>>().join(", "))
        }
        plain => plain.to_string(),
    }
}

impl Job<'_> {
    /// Writes the tokenizer's files into the scratch folder.
    pub(crate) fn save_tokenizer(&self) -> Result<()> {
        let (folder, defaults) = (self.staging.scratch(), self.template_defaults());
        self.export.tokenizer.save(&folder)?;
        for path in TEMPLATES.iter().map(|name| folder.join(name)).filter(|path| path.exists()) {
            let template = fs::read_to_string(&path).map_err(Error::at(&path))?;
            let template =
                if self.export.is_plain { self.plain_template()? } else { defaults.clone() + &template };
            tensor_file::write_atomically(&path, template.as_bytes())?;
        }
        Ok(())
    }

    /// A server that is sent a chat then gives the model the prompt alone, as training did.
    fn plain_template(&self) -> Result<String> {
        let opening = if self.export.tokenizer.encode("")?.is_empty() { "" } else { "{{ bos_token }}" };
        Ok(format!("{opening}{{% for message in messages %}}{{{{ message.content }}}}{{% endfor %}}"))
    }

    /// llama.cpp and Ollama always set `enable_thinking`, to true unless told otherwise. Under another name it
    /// has the value that it had in training, or none if it had none.
    pub(crate) fn with_thinking_pinned(&self, template: String) -> String {
        const NAME: &str = "enable_thinking";
        let is_chosen = self.is_fine_tuned() || self.template_variables().contains_key(NAME);
        if is_chosen { template.replace(NAME, "thinks_as_trained") } else { template }
    }

    fn template_variables(&self) -> Map<String, Value> {
        let options = self.export.tokenizer.saved_options();
        let mut variables = options.chat_template_kwargs.clone().unwrap_or_default();
        variables.extend(options.enable_thinking.map(|is_on| ("enable_thinking".into(), is_on.into())));
        variables
    }

    /// Lines that give a template the variables and the system prompt of training, unless its caller has others.
    fn template_defaults(&self) -> String {
        let mut variables = self.template_variables();
        // A template can refer to no other kind of name.
        variables.retain(|name, _| {
            name.starts_with(|first: char| !first.is_numeric())
                && name.chars().all(|c| c.is_alphanumeric() || c == '_')
        });
        let line = |condition: &str, name: &str, value: String| {
            format!("{{% if {condition} %}}{{% set {name} = {value} %}}{{% endif %}}\n")
        };
        let mut lines: String = variables
            .iter()
            .map(|(name, value)| line(&format!("{name} is not defined"), name, literal(value)))
            .collect();
        lines.extend(self.export.system_prompt.map(|text| {
            let turn = literal(&json!([{"role": "system", "content": text}]));
            line(r#"messages and messages[0]["role"] != "system""#, "messages", format!("{turn} + messages"))
        }));
        lines
    }

    /// The tokens that end an answer, with the template's first.
    pub(crate) fn stop_tokens(&self) -> Vec<u32> {
        let mut tokens = self.export.tokenizer.stop_tokens().to_vec();
        for token in &self.weights.config.model.stop_tokens {
            if !tokens.contains(token) {
                tokens.push(*token);
            }
        }
        tokens.retain(|token| (*token as usize) < self.weights.config.model.vocabulary);
        tokens
    }
}
