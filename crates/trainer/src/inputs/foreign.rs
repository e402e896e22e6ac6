//! The tokenizer and the template that another program saved beside an adapter.

use std::path::Path;

use chat_data::{ChatTokenizer, TemplateOptions};

use crate::Result;
use crate::error::AtPath;
use crate::stored::read_json;

const CONFIG: &str = "tokenizer_config.json";
const TEMPLATE: &str = "chat_template.jinja";

/// A folder's template, from the file that holds it.
fn template(folder: &Path) -> Result<Option<String>> {
    let (file, config) = (folder.join(TEMPLATE), folder.join(CONFIG));
    if file.exists() {
        return std::fs::read_to_string(&file).at(&file).map(Some);
    }
    let config = config.exists().then(|| read_json(&config)).transpose()?.unwrap_or_default();
    let named = config["chat_template"].as_array().into_iter().flatten();
    let default = named.filter(|entry| entry["name"] == "default").map(|entry| &entry["template"]).next();
    Ok(default.unwrap_or(&config["chat_template"]).as_str().map(String::from))
}

/// The tokenizer and the template of `adapter`, each from `base` if it has none.
pub(crate) fn foreign_tokenizer(
    adapter: &Path,
    base: &Path,
    options: &TemplateOptions,
) -> Result<ChatTokenizer> {
    let has_tokenizer = ["tokenizer.json", CONFIG].iter().all(|file| adapter.join(file).exists());
    let (folder, from_the_other) = match (has_tokenizer, template(adapter)?) {
        (true, Some(_)) => (adapter, None),
        (true, None) => (adapter, template(base)?),
        (false, own) => (base, own),
    };
    let Some(text) = from_the_other.filter(|_| options.chat_template.is_none()) else {
        return Ok(ChatTokenizer::load(folder, options)?);
    };
    let file = tempfile::Builder::new().suffix(TEMPLATE).tempfile().at(&std::env::temp_dir())?;
    std::fs::write(file.path(), text).at(file.path())?;
    let mut options = options.clone();
    options.chat_template = Some(file.path().to_string_lossy().into_owned());
    Ok(ChatTokenizer::load(folder, &options)?)
}
