//! Chat templates, rendered as transformers renders them.

mod bounds;
mod data;
mod growth;
mod json;
mod python;
mod source;

use std::fmt::Write as _;
use std::sync::OnceLock;

use minijinja::{Environment, Error, ErrorKind, State, Value};
use serde_json::Map;

use crate::message::{Chat, Message};
use bounds::{MAX_DEPTH, MAX_INSTRUCTIONS, MAX_SPENT_BYTES, MAX_TEXT_BYTES, MAX_TIME, Output};

pub(crate) use json::dumps;

/// The template for a model that has none.
pub(crate) const CHATML: &str = "{% for message in messages %}\
    {{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}\
    {% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}";

const MAX_SOURCE_BYTES: usize = 1 << 20;
/// Starts the cause of a rendering that was stopped.
const PAST_LIMIT: &str = "the chat template is past a limit";

/// The variable that holds the two texts to put around each `generation` block.
const GENERATION_MARKS: &str = "__generation_marks";
/// The field of a turn that holds the two texts to put around the label of each edge of a loop's pass over it.
const PASS_MARKS: &str = "__pass_marks";
/// Ends the name of a template's copy whose loops mark their passes.
const MARKING: &str = "+passes";

/// The Jinja text of a template.
#[derive(Clone, Debug, serde::Serialize)]
pub(crate) struct Sources {
    pub default: String,
    /// Some models have a second template for chats with tools.
    pub tool_use: Option<String>,
}

pub(crate) struct Template {
    environment: Environment<'static>,
    pub sources: Sources,
    /// Whether the template marks the assistant's text itself.
    pub has_generation_tags: bool,
    prints_reasoning: OnceLock<bool>,
}

impl Template {
    /// Compiles `sources`, with `variables` visible in every rendering. All rows get the one moment
    /// `now`, so that midnight cannot fall between two renderings of a chat.
    pub fn new(
        sources: Sources,
        variables: &Map<String, serde_json::Value>,
        now: chrono::DateTime<chrono::FixedOffset>,
    ) -> Result<Self, String> {
        let mut environment = Environment::new();
        environment.set_trim_blocks(true);
        environment.set_lstrip_blocks(true);
        environment.set_debug(false);
        environment.set_fuel(Some(MAX_INSTRUCTIONS));
        python::install(&mut environment);
        growth::install(&mut environment);
        environment.add_filter("tojson", json::tojson);
        environment.add_filter(source::GENERATION, generation);
        environment.add_function(source::CHECK, bounds::check_bound);
        environment.add_function(source::CHECK_NESTED, bounds::check_nested);
        environment.add_function(source::COUNT, bounds::count_printed);
        environment.add_function(source::PASS, pass);
        environment.add_function("raise_exception", |message: String| Err::<(), _>(invalid(message)));
        environment.add_function("strftime_now", move |format: &str| {
            let mut text = String::new();
            write!(text, "{}", now.format(format)).map_err(|_| invalid("bad format for strftime_now"))?;
            Ok(text)
        });
        environment.add_global("tools", ());
        environment.add_global("documents", ());
        for (name, value) in variables {
            environment.add_global(name.clone(), Value::from_serialize(value));
        }

        let mut has_generation_tags = false;
        for (name, text) in [("default", Some(&sources.default)), ("tool_use", sources.tool_use.as_ref())] {
            let Some(text) = text else { continue };
            if text.len() > MAX_SOURCE_BYTES {
                return Err(format!("the chat template is larger than {} MiB", MAX_SOURCE_BYTES >> 20));
            }
            for (name, marks_passes) in [(name.to_owned(), false), (format!("{name}{MARKING}"), true)] {
                let adapted = source::adapt(text, marks_passes);
                has_generation_tags |= adapted.has_generation_tags;
                let compiled = environment.add_template_owned(name, adapted.text);
                compiled
                    .map_err(|error| format!("the chat template is not valid Jinja: {}", describe(&error)))?;
            }
        }
        let template = Self { environment, sources, has_generation_tags, prints_reasoning: OnceLock::new() };
        // Loading renders many samples, and each would take as long to be stopped.
        match template.sample(Message::assistant("A")) {
            Err(cause) if is_past_limit(&cause) => Err(cause),
            _ => Ok(template),
        }
    }

    fn sample(&self, answer: Message) -> Result<String, String> {
        self.bind(&Chat::default())
            .render(&[Turn::from(&Message::user("Q")), Turn::from(&answer)], Ending::Nothing)
    }

    /// Whether it prints the reasoning that an answer has in a field of its own.
    pub fn prints_reasoning(&self) -> bool {
        const REASONING: &str = "Zq7Reasoning";
        *self.prints_reasoning.get_or_init(|| {
            self.sample(Message::assistant("A").with_reasoning(REASONING))
                .is_ok_and(|text| text.contains(REASONING))
        })
    }

    /// Whether it may read this key of a turn.
    pub fn reads_key(&self, key: &str) -> bool {
        let reads =
            |text: &String| text.match_indices(key).any(|(at, _)| text[..at].ends_with(['.', '\'', '"']));
        self.sources.tool_use.iter().chain([&self.sources.default]).any(reads)
    }

    /// Fixes a chat's tools and variables, for several renderings of its turns.
    pub fn bind(&self, chat: &Chat) -> Renderer<'_> {
        let mut variables: Vec<_> =
            chat.variables.iter().map(|(name, value)| (name.into(), Value::from_serialize(value))).collect();
        if !chat.tools.is_empty() {
            variables.push(("tools".into(), chat.tools.iter().map(data::value).collect()));
        }
        let name =
            if !chat.tools.is_empty() && self.sources.tool_use.is_some() { "tool_use" } else { "default" };
        Renderer { environment: &self.environment, name, variables }
    }
}

/// A turn as the template sees it. It is cheap to clone.
#[derive(Clone)]
pub(crate) struct Turn(Value);

impl Turn {
    /// A turn at whose passes [`Renderer::render_marking_passes`] prints `open`, a label and `close`. The label
    /// is `B` where a pass begins and `E` where it ends, then a number for the loop.
    pub fn marking_passes(message: &Message, open: &str, close: &str) -> Self {
        let mut message = message.clone();
        message.fields.insert(PASS_MARKS.into(), serde_json::json!([open, close]));
        Self::from(&message)
    }
}

impl From<&Message> for Turn {
    fn from(message: &Message) -> Self {
        Self(data::object(&message.fields))
    }
}

/// What follows the last turn of a rendering.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Nothing,
    GenerationPrompt,
}

#[derive(Clone)]
pub(crate) struct Renderer<'a> {
    environment: &'a Environment<'static>,
    name: &'static str,
    variables: Vec<(Value, Value)>,
}

impl Renderer<'_> {
    /// A renderer that puts `open` and `close` around each `generation` block.
    pub fn marking_generation(&self, open: &str, close: &str) -> Self {
        let mut renderer = self.clone();
        renderer.variables.push((GENERATION_MARKS.into(), Value::from_iter([open, close])));
        renderer
    }

    pub fn render(&self, turns: &[Turn], ending: Ending) -> Result<String, String> {
        self.render_named(self.name, turns, ending)
    }

    pub fn render_marking_passes(&self, turns: &[Turn]) -> Result<String, String> {
        self.render_named(&format!("{}{MARKING}", self.name), turns, Ending::Nothing)
    }

    fn render_named(&self, name: &str, turns: &[Turn], ending: Ending) -> Result<String, String> {
        let own = [
            ("messages".into(), turns.iter().map(|turn| turn.0.clone()).collect()),
            ("add_generation_prompt".into(), (ending == Ending::GenerationPrompt).into()),
        ];
        let context: Value = self.variables.iter().cloned().chain(own).collect();
        growth::reset();
        let mut output = Output::start();
        (self.environment.get_template(name))
            .and_then(|template| template.render_captured_to(context, &mut output).map(drop))
            .map_err(|error| match limit(&error) {
                Some(limit) => format!("{PAST_LIMIT}: {limit}; give another --chat-template"),
                None => format!("the chat template fails on this conversation: {}", describe(&error)),
            })?;
        String::from_utf8(output.0).map_err(|error| error.to_string())
    }
}

fn generation(state: &State, body: Value) -> Result<Value, Error> {
    let Some(marks) = state.lookup(GENERATION_MARKS) else { return Ok(body) };
    Ok(between(&marks, body)?.into())
}

fn pass(item: &Value, label: &str) -> Result<String, Error> {
    let marks = item.get_attr(PASS_MARKS).ok().filter(|marks| !marks.is_undefined());
    marks.map_or(Ok(String::new()), |marks| between(&marks, label))
}

fn between(marks: &Value, text: impl std::fmt::Display) -> Result<String, Error> {
    Ok(format!("{}{text}{}", marks.get_item_by_index(0)?, marks.get_item_by_index(1)?))
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorKind::InvalidOperation, message.into())
}

/// Whether `cause` is that of a rendering that was stopped, which is not worth trying in another form.
pub(crate) fn is_past_limit(cause: &str) -> bool {
    cause.starts_with(PAST_LIMIT)
}

fn limit(error: &Error) -> Option<String> {
    Some(match error.kind() {
        ErrorKind::OutOfFuel => {
            format!("it runs for more than {} s or {MAX_INSTRUCTIONS} steps", MAX_TIME.as_secs())
        }
        ErrorKind::WriteFailure => {
            format!(
                "it makes more than {} MiB of text at once, or {} GiB in all",
                MAX_TEXT_BYTES >> 20,
                MAX_SPENT_BYTES >> 30
            )
        }
        ErrorKind::BadSerialization => format!("it nests a value more than {MAX_DEPTH} levels deep"),
        _ => return None,
    })
}

fn describe(error: &Error) -> String {
    let cause = match (error.kind(), error.detail()) {
        (ErrorKind::InvalidOperation, Some(detail)) => detail.to_owned(),
        (kind, Some(detail)) => format!("{kind}: {detail}"),
        (kind, None) => kind.to_string(),
    };
    match error.line() {
        Some(line) => format!("{cause} (line {line} of the template)"),
        None => cause,
    }
}
