//! Rewrites the tags of a template that the engine lacks or cannot bound. Lines keep their numbers.

mod operators;

use std::sync::LazyLock;

use regex::{Captures, Regex};

/// The filter that stands for a `generation` block.
pub(super) const GENERATION: &str = "__generation";
/// The function that enforces the bounds on time and size.
pub(super) const CHECK: &str = "__check";
/// The same, for a value that may be nested.
pub(super) const CHECK_NESTED: &str = "__check_nested";
/// The function that counts the template's own text as printed.
pub(super) const COUNT: &str = "__count";
/// The function whose result is printed at both ends of a loop's body.
pub(super) const PASS: &str = "__pass";

/// Shorter text between two tags is bounded well enough by the number of instructions.
const COUNTED_TEXT_BYTES: usize = 64;
const STRING: &str = r#""(?:\\.|[^"\\])*"|'(?:\\.|[^'\\])*'"#;

fn pattern(source: &str) -> Regex {
    Regex::new(source).expect("the pattern is valid")
}

/// Matches comments, raw blocks and expressions too, so that a tag quoted in one is passed over.
static TAG: LazyLock<Regex> = LazyLock::new(|| {
    let code = format!("(?:{STRING}|.)*?");
    let raw = r"(?<raw>\{%[-+]?\s*raw\s*[-+]?%\}.*?\{%[-+]?\s*endraw\s*[-+]?%\})";
    let block = format!(r"(?<open>\{{%[-+]?)(?<body>\s*(?<keyword>\w+)(?<rest>{code}))(?<close>[-+]?%\}})");
    pattern(&format!(r"(?s)\{{#.*?#\}}|{raw}|\{{\{{{code}\}}\}}|{block}"))
});

pub(super) struct Adapted {
    pub text: String,
    pub has_generation_tags: bool,
}

/// The template for the engine. With `marks_passes`, its loops call [`PASS`] with their item and a label.
pub(super) fn adapt(source: &str, marks_passes: bool) -> Adapted {
    // Jinja reads every kind of line end in a template as a line feed.
    let source = source.replace("\r\n", "\n").replace('\r', "\n");
    let (mut has_generation_tags, mut loops) = (false, Vec::new());
    let (mut last_end, mut text_bytes) = (0, 0);
    let text = TAG.replace_all(&source, |tag: &Captures| {
        let [raw, open, body, keyword, rest, close] = ["raw", "open", "body", "keyword", "rest", "close"]
            .map(|name| tag.name(name).map_or("", |found| found.as_str()));
        let place = tag.get_match().range();
        text_bytes += place.start - last_end + raw.len();
        last_end = place.end;
        if keyword.is_empty() {
            let expression = tag[0].strip_prefix("{{").and_then(|code| code.strip_suffix("}}"));
            return expression
                .map_or(tag[0].to_owned(), |code| format!("{{{{{}}}}}", operators::checked(code)));
        }
        let body = format!("{}{}", &body[..body.len() - rest.len()], operators::checked(rest));

        // The first statement takes the tag's opening and the last its closing, and with them the white space.
        let mut statements = Vec::new();
        if let bytes @ COUNTED_TEXT_BYTES.. = std::mem::take(&mut text_bytes) {
            statements.push(format!(" do {COUNT}({bytes}) "));
        }
        let pass = |edge: char, (number, item): &(usize, String)| {
            format!(" if true %}}{{{{ {PASS}({item}, '{edge}{number}') }}}}{{% endif ")
        };
        let names = bound_names(keyword, rest);
        match keyword {
            "generation" => {
                has_generation_tags = true;
                statements.extend([" with ".into(), format!(" filter {GENERATION} ")]);
            }
            "endgeneration" => statements.extend([" endfilter ".into(), " endwith ".into()]),
            "for" if marks_passes => {
                let item = names.iter().flatten().last().map_or("none", String::as_str);
                let entered = (place.start, item.to_owned());
                statements.extend([body, pass('B', &entered)]);
                loops.push(entered);
            }
            "endfor" => {
                statements.extend(loops.pop().map(|left| pass('E', &left)));
                statements.push(body);
            }
            _ => statements.push(body),
        }
        let check = if may_nest(keyword, rest) { CHECK_NESTED } else { CHECK };
        statements.extend(names.map(|names| format!(" do {check}({}) ", names.join(", "))));
        format!("{open}{}{close}", statements.join("%}{%"))
    });
    Adapted { text: text.into_owned(), has_generation_tags }
}

/// Whether a statement sets a namespace's field, which outlasts a loop, or makes a list or an object. Looking
/// into every other value would slow each row.
fn may_nest(keyword: &str, rest: &str) -> bool {
    static NESTING: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"^\s*\w+\.|=\s*(?:[\[{(]|dict\b|namespace\b)"));
    matches!(keyword, "set" | "with") && NESTING.is_match(rest)
}

/// The names to which a statement gives values, if it is one that does. Only through a name can a value
/// grow from one statement to the next.
fn bound_names(keyword: &str, rest: &str) -> Option<Vec<String>> {
    static TARGETS: LazyLock<Regex> = LazyLock::new(|| pattern(r"^([\w.,()\s]+?)(?:=|\sin\b)"));
    static STRINGS: LazyLock<Regex> = LazyLock::new(|| pattern(&format!("(?s){STRING}")));
    static PARAMETER: LazyLock<Regex> = LazyLock::new(|| pattern(r"^\s*([A-Za-z_]\w*)\s*(?:$|[=)])"));
    match keyword {
        "set" | "for" => {
            let targets = TARGETS.captures(rest)?.get(1)?.as_str().split([',', '(', ')']).map(str::trim);
            Some(targets.filter(|name| !name.is_empty()).map(String::from).collect())
        }
        // Other variables may be taken for parameters, and are then checked needlessly.
        "macro" | "call" | "with" => {
            let code = STRINGS.replace_all(rest, "''");
            Some(
                code.split(['(', ',']).filter_map(|part| Some(PARAMETER.captures(part)?[1].into())).collect(),
            )
        }
        _ => None,
    }
}
