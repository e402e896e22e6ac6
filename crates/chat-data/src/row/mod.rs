//! Recognises a row's shape, and takes from it what the task needs.

mod field;
pub(crate) mod literal;
mod turns;

use serde_json::{Map, Value, json};
use xxhash_rust::xxh3::xxh3_64_with_seed;

use crate::error::excerpt;
use crate::message::{Chat, Message};
use crate::{Columns, DataOptions, Task, WarningKind};
use field::Fields;

pub(crate) use field::{Field, same_name};
pub(crate) use turns::{functions, holds_turns};

/// A prompt or an answer: plain text, which gets no template, or turns.
#[derive(Clone, Debug)]
enum Part {
    Text(String),
    Turns(Vec<Message>),
}

/// A prompt with its answers: none, one, or a chosen and a rejected one.
#[derive(Debug)]
pub(crate) enum Exchange {
    Plain { prompt: String, answers: Vec<String> },
    Templated { prompt: Chat, answers: Vec<Vec<Message>> },
}

#[derive(Debug)]
pub(crate) enum Content {
    /// The row is left out, with a warning.
    Nothing,
    Text(String),
    Chat(Chat),
    Exchange(Exchange),
}

impl Content {
    /// A hash of all that comes before the answer; of raw text, the text.
    pub fn prompt_hash(&self) -> Option<u64> {
        let add = |hash, text: &str| xxh3_64_with_seed(text.trim().as_bytes(), hash);
        let turns = match self {
            Self::Nothing => return None,
            Self::Text(prompt) | Self::Exchange(Exchange::Plain { prompt, .. }) => {
                return Some(add(0, prompt));
            }
            Self::Exchange(Exchange::Templated { prompt, .. }) => &prompt.messages[..],
            Self::Chat(chat) => match &chat.messages[..] {
                [prompt @ .., answer] if answer.is_assistant() => prompt,
                all => all,
            },
        };
        Some(turns.iter().fold(0, |hash, turn| add(hash, turn.content())))
    }
}

pub(crate) struct Row {
    pub content: Content,
    /// The names of the columns that decided its shape.
    pub shape: String,
    /// What the rewards get.
    pub columns: Map<String, Value>,
}

/// The row's `id`.
pub(crate) fn id(row: &Map<String, Value>, overrides: Option<&Columns>) -> Option<String> {
    Fields { row, overrides }.text(Field::Id).ok().flatten().map(|id| excerpt(&id))
}

pub(crate) fn read(
    row: &Map<String, Value>,
    task: Task,
    options: &DataOptions,
    warnings: &mut Vec<WarningKind>,
) -> Result<Row, String> {
    let fields = Fields { row, overrides: options.columns.as_ref() };
    let mut reader = Reader { fields, options, warnings, used: Vec::new(), columns: Map::new() };
    let content = reader.content(task)?;
    Ok(Row { content, shape: reader.used.join("/").to_lowercase(), columns: reader.columns })
}

struct Reader<'a> {
    fields: Fields<'a>,
    options: &'a DataOptions,
    warnings: &'a mut Vec<WarningKind>,
    used: Vec<&'a str>,
    columns: Map<String, Value>,
}

impl Reader<'_> {
    fn content(&mut self, task: Task) -> Result<Content, String> {
        self.check_overrides()?;
        let label = self.fields.text(Field::Label).ok().flatten();
        if label.is_some_and(|label| same_name(&label, "false")) {
            self.warnings.push(WarningKind::LabelFalse);
            return Ok(Content::Nothing);
        }
        let has = |field| self.fields.get(field).is_some();
        let mut lead = Field::LEADING.into_iter().find(|field| has(*field));
        let is_leading =
            |name: &&String| Field::of_column(name).is_some_and(|field| Field::LEADING.contains(&field));
        if let Some(name) = self.fields.row.keys().find(is_leading)
            && lead.is_none()
            && !has(Field::Chosen)
            && self.options.columns.is_none()
        {
            return Err(format!("`{name}` is null; fill it in or remove the row"));
        }
        let answered = has(Field::Output) || has(Field::Chosen);
        if task == Task::Supervised && !answered && has(Field::Text) && lead != Some(Field::Messages) {
            lead = Some(Field::Text);
        } else if has(Field::Input)
            && (lead.is_none() || lead == Some(Field::Text) && answered && self.options.columns.is_none())
        {
            lead = Some(Field::Input);
        } else if lead.is_none() && !has(Field::Chosen) {
            return Err(format!(
                "unknown shape; the columns are {}. Expected messages, conversations, instruction/output, \
                 question/answer, prompt/completion, chosen/rejected or text; name yours with --columns, as in \
                 --columns question=COLUMN,answer=COLUMN",
                self.fields.list_columns()
            ));
        }
        match task {
            Task::Supervised => self.supervised(lead),
            Task::Preference => self.pair(lead).map(Content::Exchange),
            Task::Prompts => self.bare_prompt(lead).map(Content::Exchange),
        }
    }

    fn check_overrides(&self) -> Result<(), String> {
        let mut named = self.options.columns.iter().flat_map(|columns| &columns.0);
        match named.find(|(_, name)| !self.fields.row.keys().any(|column| same_name(column, name))) {
            Some((_, name)) => {
                Err(format!("--columns names `{name}`, but the columns are {}", self.fields.list_columns()))
            }
            None => Ok(()),
        }
    }

    fn supervised(&mut self, lead: Option<Field>) -> Result<Content, String> {
        if lead == Some(Field::Text) {
            self.used.extend(self.fields.column(Field::Text).map(|column| column.0.trim()));
            let text = self.fields.text(Field::Text)?;
            self.warnings.extend(text.is_none().then_some(WarningKind::Blank));
            self.warnings
                .extend(self.options.system_prompt.as_ref().map(|_| WarningKind::SystemPromptUnused));
            return Ok(text.map_or(Content::Nothing, Content::Text));
        }
        let prompt = lead.map(|lead| self.prompt(lead)).transpose()?;
        let is_whole_chat = |turns: &[Message]| {
            let has = |field| self.fields.get(field).is_some();
            turns.last().is_some_and(Message::is_assistant) || !(has(Field::Output) || has(Field::Chosen))
        };
        let prompt = match prompt {
            Some(Part::Turns(turns)) if lead == Some(Field::Messages) && is_whole_chat(&turns) => {
                return Ok(Content::Chat(self.chat(turns)?));
            }
            prompt => prompt,
        };
        if prompt.is_some()
            && let Some(answer) = self.part(Field::Output)?
        {
            return Ok(match self.exchange(prompt, vec![answer])? {
                // Only a `prompt` is closed to supervision. A question and its answer are a chat like any other.
                Exchange::Templated { mut prompt, answers } if lead != Some(Field::Prompt) => {
                    prompt.messages.extend(answers.into_iter().flatten());
                    Content::Chat(prompt)
                }
                exchange => Content::Exchange(exchange),
            });
        }
        let chosen = self.part(Field::Chosen)?.ok_or_else(|| self.missing("answer, output or completion"))?;
        let answers = [Some(chosen), self.part(Field::Rejected)?].into_iter().flatten().collect();
        let mut exchange = self.exchange(prompt, answers)?;
        match &mut exchange {
            Exchange::Plain { answers, .. } => answers.truncate(1),
            Exchange::Templated { answers, .. } => answers.truncate(1),
        }
        self.warnings.push(WarningKind::ChosenOnly);
        Ok(Content::Exchange(exchange))
    }

    fn pair(&mut self, lead: Option<Field>) -> Result<Exchange, String> {
        let mut prompt = lead.map(|lead| self.prompt(lead)).transpose()?;
        let chosen = match self.part(Field::Chosen)? {
            Some(chosen) => Some(chosen),
            None => self
                .part(Field::Output)?
                .or_else(|| pop_answer(prompt.as_mut()?).map(|turn| Part::Turns(vec![turn]))),
        };
        let chosen = chosen.ok_or_else(|| self.missing("chosen answer"))?;
        let given = self
            .part(Field::Rejected)?
            .filter(|part| !matches!(part, Part::Text(text) if text.trim().is_empty()));
        let rejected =
            given.or_else(|| self.options.default_rejected.clone().map(Part::Text)).ok_or_else(|| {
                format!(
                    "no `rejected` answer among {}; add one, or give --default-rejected TEXT",
                    self.fields.list_columns()
                )
            })?;
        self.exchange(prompt, vec![chosen, rejected])
    }

    /// The prompt that the other tasks would give the row. Its answer is the column `answer`.
    fn bare_prompt(&mut self, lead: Option<Field>) -> Result<Exchange, String> {
        let mut prompt = lead.map(|lead| self.prompt(lead)).transpose()?;
        let used = self.used.clone();
        for (name, value) in self.fields.row.iter().filter(|(name, _)| !used.contains(&name.trim())) {
            // Rewards look for `answer` and `output`, however the file capitalises them.
            let name =
                if Field::of_column(name).is_some() { name.trim().to_lowercase() } else { name.clone() };
            self.columns.insert(name, value.clone());
        }
        let own_answer = prompt.as_mut().and_then(pop_answer);
        // A reference need not be text, as an answer must.
        let mut part = |field| self.part(field).ok().flatten();
        let (output, pair) = (part(Field::Output), [part(Field::Chosen), part(Field::Rejected)]);
        let answers = match output {
            _ if own_answer.is_some() => Vec::new(),
            Some(output) if prompt.is_some() => vec![output],
            _ => pair.into_iter().map_while(|side| side).collect(),
        };
        self.used = used;

        let mut exchange = self.exchange(prompt, answers)?;
        let answer = match &mut exchange {
            Exchange::Plain { answers, .. } => answers.drain(..).next(),
            Exchange::Templated { answers, .. } => {
                let turns = answers.drain(..).next().unwrap_or_default();
                own_answer
                    .or(turns.into_iter().rfind(Message::is_assistant))
                    .map(|turn| turn.content().into())
            }
        };
        let column = self.fields.get(Field::Output).filter(|column| !holds_turns(column)).cloned();
        let renamed =
            self.options.columns.as_ref().is_some_and(|columns| columns.0.contains_key(&Field::Output));
        let is_given =
            self.columns.get("answer").is_some_and(|given| !given.is_null() && !holds_turns(given));
        let answer = answer.map(Value::from);
        let answer = if renamed { column.or(answer) } else { answer.or(column).filter(|_| !is_given) };
        self.columns.extend(answer.map(|answer| ("answer".into(), answer)));
        Ok(exchange)
    }

    fn missing(&self, what: &str) -> String {
        format!(
            "no {what}; the columns are {}. Add it, or name its column with --columns",
            self.fields.list_columns()
        )
    }

    fn part(&mut self, field: Field) -> Result<Option<Part>, String> {
        let Some((name, value)) = self.fields.column(field) else { return Ok(None) };
        self.used.push(name.trim());
        let part = if field == Field::Messages || !value.is_string() && holds_turns(value) {
            turns::read(value).map(Part::Turns)
        } else {
            field::text(value).map(Part::Text)
        };
        part.map(Some).map_err(|cause| format!("`{name}` {cause}"))
    }

    fn prompt(&mut self, lead: Field) -> Result<Part, String> {
        let text = match self.part(lead)?.ok_or_else(|| self.missing("prompt"))? {
            Part::Text(text) if !matches!(lead, Field::Prompt | Field::Text) => text,
            as_given => return Ok(as_given),
        };
        if text.trim().is_empty() {
            return Err(format!("the {lead} is empty; fill it in or remove the row"));
        }
        let input = if lead == Field::Input { None } else { self.fields.text(Field::Input)? };
        let question = [Some(text), input].into_iter().flatten().collect::<Vec<_>>().join("\n\n");
        let mut turns = self.history()?;
        turns.push(Message::user(question));
        Ok(Part::Turns(turns))
    }

    /// The earlier rounds of an instruction row, as pairs of question and answer.
    fn history(&self) -> Result<Vec<Message>, String> {
        let Some(history) = self.fields.get(Field::History).filter(|history| *history != "") else {
            return Ok(Vec::new());
        };
        let rounds = turns::structured(history)
            .ok()
            .and_then(|rounds| serde_json::from_value(rounds.into_owned()).ok());
        let rounds: Vec<(String, String)> =
            rounds.ok_or("`history` should be a list of [question, answer] pairs")?;
        Ok(rounds
            .into_iter()
            .flat_map(|(question, answer)| [Message::user(question), Message::assistant(answer)])
            .collect())
    }

    fn exchange(&mut self, prompt: Option<Part>, mut answers: Vec<Part>) -> Result<Exchange, String> {
        let prompt = implicit_prompt(&mut answers, prompt.is_none()).or(prompt);
        let texts = answers
            .iter()
            .map(|answer| if let Part::Text(text) = answer { Some(text.clone()) } else { None });
        let turns = match (prompt.ok_or_else(|| self.missing("prompt"))?, texts.collect::<Option<Vec<_>>>()) {
            (Part::Text(prompt), _) if prompt.is_empty() => {
                return Err("the prompt is empty; fill it in or remove the row".into());
            }
            (Part::Text(prompt), Some(answers)) => {
                self.warnings
                    .extend(self.options.system_prompt.as_ref().map(|_| WarningKind::SystemPromptUnused));
                return Ok(Exchange::Plain { prompt, answers });
            }
            (Part::Text(prompt), None) => vec![Message::user(prompt)],
            (Part::Turns(turns), _) => turns,
        };
        let as_turns = |answer| match answer {
            Part::Text(text) => vec![Message::assistant(text)],
            Part::Turns(turns) => turns,
        };
        Ok(Exchange::Templated {
            prompt: self.chat(turns)?,
            answers: answers.into_iter().map(as_turns).collect(),
        })
    }

    /// `messages`, with the system prompt, the tools and the variables that the row and the options add.
    fn chat(&mut self, mut messages: Vec<Message>) -> Result<Chat, String> {
        let first = messages.first().ok_or("the chat has no turns; add some or remove the row")?;
        let has_system = matches!(first.role(), "system" | "developer");
        let (own, given) = (self.fields.text(Field::System)?, self.options.system_prompt.clone());
        self.warnings.extend(
            (given.is_some() && (has_system || own.is_some())).then_some(WarningKind::SystemPromptUnused),
        );
        if !has_system && let Some(system) = own.or(given) {
            messages.insert(0, Message::system(system));
        }

        let mut chat = Chat::new(messages);
        if let Some(tools) = self.fields.get(Field::Tools) {
            chat.tools = turns::list(tools).map_err(|cause| format!("`tools` {cause}"))?;
        }
        // ShareGPT lists bare functions, and templates expect each inside a tool.
        if self.fields.column(Field::Messages).is_some_and(|(name, _)| same_name(name, "conversations")) {
            for tool in chat.tools.iter_mut().filter(|tool| tool.get("function").is_none()) {
                *tool = json!({"type": "function", "function": tool.take()});
            }
        }
        if let Some(variables) = self.fields.get(Field::Variables) {
            let objects =
                turns::list(variables).map_err(|cause| format!("`chat_template_kwargs` {cause}"))?;
            chat.variables = objects.iter().filter_map(Value::as_object).flat_map(Map::clone).collect();
        }
        Ok(chat)
    }
}

fn pop_answer(prompt: &mut Part) -> Option<Message> {
    match prompt {
        Part::Turns(turns) => turns.pop_if(|turn| turn.is_assistant()),
        Part::Text(_) => None,
    }
}

/// Takes the prompt off answers that each repeat it, as TRL does.
fn implicit_prompt(answers: &mut [Part], needed: bool) -> Option<Part> {
    match answers {
        [Part::Text(chosen), Part::Text(rejected)] if needed => {
            let equal = chosen.bytes().zip(rejected.bytes()).take_while(|(a, b)| a == b).count();
            let shared = &chosen[..chosen.floor_char_boundary(equal)];
            let end = shared.strip_suffix(' ').unwrap_or(shared).len();
            rejected.drain(..end);
            (end > 0).then(|| Part::Text(chosen.drain(..end).collect()))
        }
        [Part::Turns(chosen), rest @ ..] if chosen.first().is_some_and(|turn| !turn.is_assistant()) => {
            let mut end = chosen.len() - 1;
            if let [Part::Turns(rejected)] = rest
                && rejected.first().is_some_and(|turn| !turn.is_assistant())
            {
                end = chosen[..end]
                    .iter()
                    .zip(&rejected[..rejected.len() - 1])
                    .take_while(|(a, b)| a == b)
                    .count();
                rejected.drain(..end);
            }
            (end > 0).then(|| Part::Turns(chosen.drain(..end).collect()))
        }
        _ => None,
    }
}
