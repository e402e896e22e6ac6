//! The columns that a row's example does not use: metadata, or content that would be lost.

use serde_json::Value;

use super::fields::Fields;
use super::{Content, Exchange};
use crate::error::excerpt;
use crate::field::{Field, is_among};
use crate::message::{Chat, Message};

const MEDIA: [&str; 14] = [
    "image",
    "images",
    "image_url",
    "image_urls",
    "image_path",
    "image_paths",
    "img",
    "pixel_values",
    "video",
    "videos",
    "video_path",
    "audio",
    "audios",
    "audio_path",
];
const CLASSES: [&str; 12] = [
    "label",
    "labels",
    "label_text",
    "target",
    "class",
    "classes",
    "sentiment",
    "intent",
    "intents",
    "emotion",
    "emotions",
    "category",
];
/// About a row, however many words they have.
const METADATA: [&str; 21] = [
    "id",
    "uuid",
    "url",
    "path",
    "file",
    "filename",
    "license",
    "licence",
    "author",
    "authors",
    "date",
    "dataset",
    "category",
    "categories",
    "tags",
    "keywords",
    "topic",
    "topics",
    "model",
    "meta",
    "metadata",
];
/// Fewer words are a name or a tag.
const PROSE_WORDS: usize = 5;
/// The same in a script without spaces.
const PROSE_CHARACTERS: usize = 12;

/// Content that no example would have.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Lost {
    pub name: String,
    pub kind: Kind,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Kind {
    Media,
    /// A class or an answer beside raw text, which is in the column named.
    Class(String),
    /// Its start.
    Prose(String),
    /// A key of a turn, with its start.
    TurnProse(String),
    /// A key of a turn.
    LossFlag,
}

pub(super) fn is_empty(value: &Value) -> bool {
    match value {
        Value::Null => true,
        Value::String(text) => matches!(text.trim(), "" | "[]"),
        Value::Array(items) => items.is_empty(),
        _ => false,
    }
}

pub(super) fn is_media(name: &str, value: &Value) -> bool {
    is_among(name, &MEDIA) && !is_empty(value) && !value.is_boolean() && !value.is_number()
}

fn is_prose(text: &str) -> bool {
    let is_word = |word: &&str| word.contains(char::is_alphabetic);
    let is_unspaced = |c: &char| *c >= '\u{e00}' && c.is_alphabetic();
    text.split_whitespace().filter(is_word).nth(PROSE_WORDS - 1).is_some()
        || !text.is_ascii() && text.chars().filter(is_unspaced).nth(PROSE_CHARACTERS - 1).is_some()
}

/// The start of the first prose in `value` that is `lost`.
pub(super) fn prose(value: &Value, lost: &impl Fn(&str) -> bool) -> Option<String> {
    match value {
        Value::String(text) => (is_prose(text) && lost(text.trim())).then(|| excerpt(text.trim())),
        Value::Array(items) => items.iter().find_map(|item| prose(item, lost)),
        Value::Object(entries) => entries.values().find_map(|item| prose(item, lost)),
        _ => None,
    }
}

/// The texts of an example, in order.
fn texts(content: &Content) -> Vec<&str> {
    fn turns<'a>(chat: &'a Chat, answers: &'a [Vec<Message>]) -> Vec<&'a str> {
        let all = chat.messages.iter().chain(answers.iter().flatten());
        all.flat_map(|turn| [turn.text("reasoning_content"), turn.content()]).collect()
    }
    let mut texts = match content {
        Content::Nothing | Content::Tokens(_) => Vec::new(),
        Content::Text(text) => vec![text.as_str()],
        Content::Chat(chat) => turns(chat, &[]),
        Content::Exchange(Exchange::Plain { prompt, answers }) => {
            [prompt].into_iter().chain(answers).map(String::as_str).collect()
        }
        Content::Exchange(Exchange::Templated { prompt, answers }) => turns(prompt, answers),
    };
    texts.retain(|text| !text.trim().is_empty());
    texts
}

/// What would be lost with the unread column `name`. `read` are the columns that the example has.
pub(super) fn classify(
    name: &str,
    value: &Value,
    content: &Content,
    fields: Fields,
    read: &[&str],
) -> Option<Kind> {
    if let (Content::Text(whole), Some((text, _))) = (content, fields.column(Field::Text)) {
        let is_flag = value.is_boolean() || value.as_str().is_some_and(|label| is_among(label, &["true"]));
        // Corpora have categories too, but among other columns.
        let is_class = is_among(name, &CLASSES) && (!is_among(name, &["category"]) || fields.row.len() == 2);
        let is_answer = matches!(Field::of_column(name), Some(Field::Output | Field::Chosen))
            && super::text(value).is_ok_and(|answer| !whole.contains(answer.trim()));
        if (is_class && !is_flag || is_answer) && !fields.is_chosen(Field::Text) {
            return Some(Kind::Class(text.trim().into()));
        }
        if is_among(name, &["title"]) {
            return None;
        }
    }
    // A row that serves as an example and as a pair has more answers than either takes.
    let is_answer = matches!(Field::of_column(name), Some(Field::Output | Field::Chosen | Field::Rejected));
    if is_answer && (fields.get(Field::Rejected).is_some() || fields.get(Field::Chosen).is_some()) {
        return None;
    }
    // The second is a record of `temper synth`, whose other columns are the judge's.
    if is_among(name, &METADATA) || fields.row.contains_key("task_hash") {
        return None;
    }
    prose(value, &|prose| {
        let texts = texts(content);
        // Datasets often carry each row once more, in some model's prompt format.
        let mut cells = read.iter().map(|name| fields.named(name).and_then(|cell| cell.1.as_str()));
        let has = |text: &str| prose.contains(text.trim());
        let is_rendering = match content {
            Content::Text(_) => false,
            _ if is_among(name, &["prompt"]) => cells.next().flatten().is_some_and(has),
            _ => {
                texts.len() > 1 && (texts.iter().copied().all(has) || cells.all(|cell| cell.is_some_and(has)))
            }
        };
        !is_rendering && !texts.concat().contains(prose)
    })
    .map(Kind::Prose)
}

/// `text` as one word of a shell's command.
fn quoted(text: &str) -> String {
    match text.chars().all(|c| c.is_alphanumeric() || "_-.=,".contains(c)) {
        true => text.into(),
        false => format!("'{}'", text.replace('\'', r"'\''")),
    }
}

/// Says what is lost, with the options that would use it or leave it out. `prompt` is the field that has the
/// prompt and its template, `columns` are the other fields that were named, and `ignored` the ignored columns.
pub(crate) fn explain(
    lost: &[Lost],
    prompt: Option<(Field, String)>,
    columns: &[String],
    ignored: &[String],
) -> String {
    let facts = lost.iter().map(|Lost { name, kind }| match kind {
        Kind::Media => format!("`{name}` holds images, video or audio, and only text can be trained on"),
        Kind::Class(text) => format!("`{name}` stands beside `{text}`, and only the text would be learnt"),
        Kind::Prose(start) => format!("`{name}` holds text that the example lacks ({start:?})"),
        Kind::TurnProse(start) => format!("a turn's `{name}` holds text that the example lacks ({start:?})"),
        Kind::LossFlag => {
            format!("a turn's `{name}` may say what to train on, in a way that temper cannot follow")
        }
    });
    let mut message = facts.collect::<Vec<_>>().join("; ");
    let prose = lost.iter().filter(|lost| matches!(lost.kind, Kind::Prose(_)));
    let prose: String = prose.map(|lost| format!(r"{{{}}}\n\n", lost.name)).collect();
    let class = lost
        .iter()
        .find_map(|lost| if let Kind::Class(text) = &lost.kind { Some((text, &lost.name)) } else { None });
    if let Some((text, class)) = class {
        let [answer, raw] =
            [format!("question={text},answer={class}"), format!("text={text}")].map(|line| quoted(&line));
        message += &format!(
            ". To learn `{class}` from the text, give --columns {answer}. For the text alone, --columns {raw}"
        );
    } else if let Some((field, template)) = prompt.filter(|_| !prose.is_empty()) {
        let line = [&[format!("{field}={prose}{template}")], columns].concat().join(",");
        message += &format!(". To put it in the {field}, give --columns {}", quoted(&line));
    } else if !prose.is_empty() {
        message += ". To use it, name its field with --columns";
    }
    let names: Vec<_> =
        ignored.iter().chain(lost.iter().map(|lost| &lost.name)).map(|name| quoted(name)).collect();
    format!("{message}. To train without it, give --ignore-columns {}", names.join(" "))
}
