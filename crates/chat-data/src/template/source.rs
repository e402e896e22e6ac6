//! Rewrites the tags of a template that the engine lacks or cannot bound. Lines keep their numbers.

use std::sync::LazyLock;

use regex::{Captures, Regex};

/// The filter that stands for a `generation` block.
pub(super) const GENERATION: &str = "__generation";
/// The function that enforces the bounds on time and size.
pub(super) const CHECK: &str = "__check";

/// Matches comments, raw blocks and expressions too, so that a tag quoted in one is passed over.
static TAG: LazyLock<Regex> = LazyLock::new(|| {
    let code = r#"(?:"(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'|.)*?"#;
    let raw = r"\{%[-+]?\s*raw\s*[-+]?%\}.*?\{%[-+]?\s*endraw\s*[-+]?%\}";
    let block = format!(
        r"(?<open>\{{%[-+]?)(?<body>\s*(?<keyword>\w+)\s*(?<target>[\w.]*){code})(?<close>[-+]?%\}})"
    );
    Regex::new(&format!(r"(?s)\{{#.*?#\}}|{raw}|\{{\{{{code}\}}\}}|{block}")).expect("the pattern is valid")
});

/// The template for the engine, and whether it has `generation` tags.
pub(super) fn adapt(source: &str) -> (String, bool) {
    // Jinja reads every kind of line end in a template as a line feed.
    let source = source.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n");
    let mut tagged = false;
    let adapted = TAG.replace_all(&source, |tag: &Captures| {
        let [open, body, keyword, target, close] = ["open", "body", "keyword", "target", "close"]
            .map(|name| tag.name(name).map_or("", |m| m.as_str()));
        match keyword {
            "generation" => {
                tagged = true;
                format!("{open} with %}}{{% filter {GENERATION} {close}")
            }
            "endgeneration" => format!("{open} endfilter %}}{{% endwith {close}"),
            // Only a namespace's attribute can carry a value from one turn of a loop to the next.
            "set" if target.contains('.') => format!("{open} do {CHECK}({target}) %}}{{%{body}{close}"),
            "endfor" => format!("{open} do {CHECK}() %}}{{%{body}{close}"),
            _ => tag[0].to_owned(),
        }
    });
    (adapted.into_owned(), tagged)
}
