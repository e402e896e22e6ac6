//! From a row's fields to what each task needs.

use serde_json::{Map, Value, json};

use super::choices::Choices;
use super::fields::Fields;
use super::unread::{self, Kind};
use super::{Content, Context, Diagnostics, Exchange, Row, label, tokens, tools, turns};
use crate::cell::{self, holds_turns};
use crate::field::{Field, is_among, same_name};
use crate::message::{Chat, MASKED_BYTES, Message};
use crate::{SpecialTokens, Task, WarningKind, literal};

/// A prompt or an answer: plain text, which gets no template, or turns.
#[derive(Clone, Debug)]
enum Part {
    Text(String),
    Turns(Vec<Message>),
}

pub(crate) fn read(
    row: &Map<String, Value>,
    task: Task,
    context: Context,
    diagnostics: &mut Diagnostics,
) -> Result<Row, String> {
    let fields = Fields { row, overrides: context.options.columns.as_ref() };
    let (shape, others, columns, labels) = Default::default();
    let mut reader =
        Reader { fields, context, diagnostics, shape, others, columns, labels, choices: None, lead: None };
    let content = reader.content(task)?;
    if !matches!(content, Content::Nothing) {
        reader.classify_unread(&content, task);
    }
    let shape: Vec<_> = reader.shape.iter().map(|name| name.trim()).collect();
    Ok(Row { content, shape: shape.join("/").to_lowercase(), columns: reader.columns, labels: reader.labels })
}

/// The task that `row` is read for, where `task` leaves that to each row.
pub(crate) fn task_for(row: &Map<String, Value>, task: Task, context: Context) -> Task {
    if task != Task::AnswersOrPrompts {
        return task;
    }
    let fields = Fields { row, overrides: context.options.columns.as_ref() };
    let has = |field| fields.get(field).is_some();
    let is_bare = |row: Row| !row.columns.contains_key("answer");
    let has_answer = [Field::Output, Field::Chosen, Field::Text, Field::InputIds].into_iter().any(has)
        || !read(row, Task::Prompts, context, &mut Diagnostics::default()).is_ok_and(is_bare);
    if has_answer { Task::Supervised } else { Task::Prompts }
}

struct Reader<'a> {
    fields: Fields<'a>,
    context: Context<'a>,
    diagnostics: &'a mut Diagnostics,
    /// The columns of the prompt and the answers.
    shape: Vec<&'a str>,
    /// The other columns that were read.
    others: Vec<&'a str>,
    lead: Option<Field>,
    /// Those that were added to the question.
    choices: Option<Choices>,
    columns: Map<String, Value>,
    labels: Vec<bool>,
}

impl<'a> Reader<'a> {
    fn has(&self, field: Field) -> bool {
        self.fields.get(field).is_some()
    }

    /// The value of a field that does not decide the shape, which counts as read from now on.
    fn take(&mut self, field: Field) -> Option<&'a Value> {
        let (name, value) = self.fields.column(field)?;
        self.others.push(name);
        Some(value)
    }

    /// The same as text, if it has any.
    fn take_text(&mut self, field: Field) -> Result<Option<String>, String> {
        let Some((name, value)) = self.fields.column(field) else { return Ok(None) };
        self.others.push(name);
        let text = cell::text(value).map_err(|cause| format!("`{name}` {cause}"))?;
        Ok(Some(text).filter(|text| !text.trim().is_empty()))
    }

    fn content(&mut self, task: Task) -> Result<Content, String> {
        if task != Task::Labelled
            && self
                .fields
                .get(Field::Label)
                .is_some_and(|label| cell::text(label).is_ok_and(|label| same_name(&label, "false")))
        {
            self.diagnostics.warnings.push(WarningKind::LabelFalse);
            return Ok(Content::Nothing);
        }
        let named = self.context.options.columns.is_some();
        let mut lead = Field::LEADING.into_iter().find(|field| self.has(*field));
        if self.has(Field::InputIds) && (lead.is_none() || self.fields.is_chosen(Field::InputIds)) {
            return self.tokens(task);
        }
        let is_leading =
            |name: &&String| Field::of_column(name).is_some_and(|field| Field::LEADING.contains(&field));
        if lead.is_none()
            && !named
            && !self.has(Field::Chosen)
            && let Some(name) = self.fields.row.keys().find(is_leading)
        {
            return Err(format!("`{name}` is null; fill it in or remove the row"));
        }
        let answered = self.has(Field::Output) || self.has(Field::Chosen);
        if task == Task::Supervised && !answered && self.has(Field::Text) && lead != Some(Field::Messages) {
            lead = Some(Field::Text);
        } else if (lead.is_none() || lead == Some(Field::Text) && answered && !named)
            && self.has(Field::Input)
        {
            lead = Some(Field::Input);
        } else if lead.is_none() && !self.has(Field::Chosen) {
            return Err(format!(
                "unknown shape; the columns are {}. Expected messages, conversations, instruction/output, \
                 question/answer, prompt/completion, chosen/rejected, text or input_ids; name yours with \
                 --columns, as in --columns question=COLUMN,answer=COLUMN",
                self.fields.list_columns()
            ));
        }
        self.lead = lead;
        match task {
            Task::Supervised | Task::AnswersOrPrompts => self.supervised(lead),
            Task::Labelled => self.labelled(lead).map(Content::Exchange),
            Task::Preference => self.pair(lead).map(Content::Exchange),
            Task::Prompts => self.bare_prompt(lead).map(Content::Exchange),
        }
    }

    /// Sorts the columns that `content` does not use into metadata and what would be lost.
    fn classify_unread(&mut self, content: &Content, task: Task) {
        if self.shape.len() == self.fields.row.len() {
            return;
        }
        self.take(Field::Id);
        let (fields, options) = (self.fields, self.context.options);
        let is_read = |name: &str| {
            self.shape.contains(&name)
                || self.others.contains(&name)
                || fields.overrides.is_some_and(|columns| {
                    columns.feeds(name, |made| is_among(made, &self.shape) || is_among(made, &self.others))
                })
        };
        for (name, value) in
            fields.row.iter().filter(|(name, value)| !unread::is_empty(value) && !is_read(name))
        {
            let loss = match task {
                _ if unread::is_media(name, value) => Some(Kind::Media),
                // The rewards get them.
                Task::Prompts => continue,
                _ if matches!(content, Content::Tokens(_)) => None,
                _ => unread::classify(name, value, content, fields, &self.shape),
            };
            self.diagnostics.note(name.trim().into(), loss, options);
        }
        if !self.diagnostics.lost.is_empty()
            && let Some(lead) = self.lead
            && let Some((name, Value::String(_))) = fields.column(lead).filter(|_| lead != Field::Messages)
        {
            let template = if name.contains('{') { name.into() } else { format!("{{{}}}", name.trim()) };
            self.diagnostics.prompt = Some((lead, template));
        }
    }

    fn tokens(&mut self, task: Task) -> Result<Content, String> {
        let mut sequence = tokens::read(self.fields, self.context.tokenizer, &mut self.shape)?;
        let start = sequence.answer_start();
        match task {
            Task::Supervised | Task::AnswersOrPrompts => {}
            Task::Labelled => self.labels = vec![self.label()?],
            Task::Preference => {
                return Err(
                    "a row of `input_ids` is no pair; give `prompt`, `chosen` and `rejected` as text".into(),
                );
            }
            Task::Prompts if sequence.tokens.is_empty() => {
                return Err("`input_ids` is empty; remove the row".into());
            }
            Task::Prompts => {
                self.columns = self.for_rewards();
                if start > 1 && start < sequence.len() {
                    let answer =
                        self.context.tokenizer.decode(&sequence.tokens[start..], SpecialTokens::Skip);
                    self.columns.entry("answer").or_insert(answer.map_err(|error| error.to_string())?.into());
                    sequence = sequence.window(0, start);
                }
                sequence.supervised.fill(false);
            }
        }
        Ok(Content::Tokens(sequence))
    }

    fn supervised(&mut self, lead: Option<Field>) -> Result<Content, String> {
        if lead == Some(Field::Text) && !(self.fields.is_chosen(Field::Output) && self.has(Field::Output)) {
            let text = self.take_text(Field::Text)?;
            self.shape.extend(self.others.pop());
            self.diagnostics.warnings.extend(text.is_none().then_some(WarningKind::Blank));
            self.note_unused_system_prompt();
            return Ok(text.map_or(Content::Nothing, Content::Text));
        }
        let prompt = lead.map(|lead| self.prompt(lead)).transpose()?;
        let is_whole_chat = |turns: &[Message]| {
            turns.last().is_some_and(Message::is_assistant)
                || !(self.has(Field::Output) || self.has(Field::Chosen))
        };
        let prompt = match prompt {
            Some(Part::Turns(turns)) if lead == Some(Field::Messages) && is_whole_chat(&turns) => {
                let mut chat = self.chat(turns)?;
                tools::remove_padding(&mut chat.tools, chat.messages.iter_mut());
                return Ok(Content::Chat(chat));
            }
            prompt => prompt,
        };
        if prompt.is_some()
            && let Some(answer) = self.answer()?
        {
            let answer = self.with_reasoning(answer, matches!(prompt, Some(Part::Turns(_))));
            return Ok(match self.exchange(prompt, vec![answer])? {
                // Only a `prompt` is closed to supervision. A question and its answer are a chat like any other.
                Exchange::Templated { mut prompt, answers } if lead != Some(Field::Prompt) => {
                    prompt.messages.extend(answers.into_iter().flatten());
                    Content::Chat(prompt)
                }
                exchange => Content::Exchange(exchange),
            });
        }
        let chosen = self
            .part(Field::Chosen)?
            .ok_or_else(|| self.missing("answer, output or completion", "answer"))?;
        let answers = [Some(chosen), self.part(Field::Rejected)?].into_iter().flatten().collect();
        let mut exchange = self.exchange(prompt, answers)?;
        match &mut exchange {
            Exchange::Plain { answers, .. } => answers.truncate(1),
            Exchange::Templated { answers, .. } => answers.truncate(1),
        }
        self.diagnostics.warnings.push(WarningKind::ChosenOnly);
        Ok(Content::Exchange(exchange))
    }

    fn pair(&mut self, lead: Option<Field>) -> Result<Exchange, String> {
        let mut prompt = lead.map(|lead| self.prompt(lead)).transpose()?;
        let chosen = match self.part(Field::Chosen)? {
            Some(chosen) => Some(chosen),
            None => {
                self.answer()?.or_else(|| pop_answer(prompt.as_mut()?).map(|turn| Part::Turns(vec![turn])))
            }
        };
        let chosen = chosen.ok_or_else(|| self.missing("chosen answer", "chosen"))?;
        let given = self
            .part(Field::Rejected)?
            .filter(|part| !matches!(part, Part::Text(text) if text.trim().is_empty()));
        let rejected = given
            .or_else(|| self.context.options.default_rejected.clone().map(Part::Text))
            .ok_or_else(|| {
                format!(
                    "no `rejected` answer among {}; add one, or give --default-rejected TEXT",
                    self.fields.list_columns()
                )
            })?;
        let exchange = self.exchange(prompt, vec![chosen, rejected])?;
        match &exchange {
            Exchange::Templated { answers, .. }
                if answers.iter().flatten().any(|turn| turn.fields.contains_key(MASKED_BYTES)) =>
            {
                Err("a part of an answer is masked, and a pair compares whole answers; remove the flag"
                    .into())
            }
            _ => Ok(exchange),
        }
    }

    fn label(&mut self) -> Result<bool, String> {
        let missing =
            || self.missing("`label` that says whether the answer is good, and no rejected answer", "label");
        let (name, value) = self.fields.column(Field::Label).ok_or_else(missing)?;
        self.others.push(name);
        label::read(name, value)
    }

    /// A prompt with one labelled answer, or with a pair. Of a chat, the answer is the last turn.
    fn labelled(&mut self, lead: Option<Field>) -> Result<Exchange, String> {
        let is_pair = self.has(Field::Rejected) || self.context.options.default_rejected.is_some();
        if is_pair && !self.has(Field::Label) {
            self.labels = vec![true, false];
            return self.pair(lead);
        } else if self.has(Field::Rejected) {
            return Err(
                "the row has both a label and a rejected answer; leave one out with --ignore-columns".into(),
            );
        }
        self.labels = vec![self.label()?];
        let mut prompt = lead.map(|lead| self.prompt(lead)).transpose()?;
        let answer = match self.answer()? {
            Some(answer) => Some(self.with_reasoning(answer, matches!(prompt, Some(Part::Turns(_))))),
            None => prompt.as_mut().and_then(pop_answer).map(|turn| Part::Turns(vec![turn])),
        };
        let answer = answer.ok_or_else(|| self.missing("answer, output or completion", "answer"))?;
        self.exchange(prompt, vec![answer])
    }

    /// The columns beside the prompt.
    fn for_rewards(&self) -> Map<String, Value> {
        let is_made = |name: &str| name.contains('{') && self.fields.overrides.is_some();
        let others =
            self.fields.row.iter().filter(|(name, _)| !self.shape.contains(&name.as_str()) && !is_made(name));
        // Rewards look for `answer` and `output`, however the file capitalises them.
        let is_usual = |name: &str| {
            Field::of_column(name).is_some_and(|field| field < Field::Choices)
                && !same_name(name, "answerKey")
        };
        let column = |(name, value): (&String, &Value)| {
            (if is_usual(name) { name.trim().to_lowercase() } else { name.clone() }, literal::plain(value))
        };
        others.map(column).collect()
    }

    /// The prompt that the other tasks would give the row. Its answer is the column `answer`.
    fn bare_prompt(&mut self, lead: Option<Field>) -> Result<Exchange, String> {
        let mut prompt = lead.map(|lead| self.prompt(lead)).transpose()?;
        self.columns = self.for_rewards();
        let (own_answer, shape) = (prompt.as_mut().and_then(pop_answer), self.shape.len());
        // A reference need not be text, as an answer must.
        let output = self.answer().ok().flatten();
        let pair = [Field::Chosen, Field::Rejected].map(|field| self.part(field).ok().flatten());
        let answers = match output {
            _ if own_answer.is_some() => Vec::new(),
            Some(output) if prompt.is_some() => vec![output],
            _ => pair.into_iter().map_while(|side| side).collect(),
        };
        self.shape.truncate(shape.max(1));

        let mut exchange = self.exchange(prompt, answers)?;
        let answer = match &mut exchange {
            Exchange::Plain { answers, .. } => answers.drain(..).next(),
            Exchange::Templated { answers, .. } => {
                let turns = answers.drain(..).next().unwrap_or_default();
                own_answer
                    .or(turns.into_iter().rfind(Message::is_assistant))
                    .map(|turn| turn.unmasked_content())
            }
        };
        let reference = |value: &Value| {
            (!holds_turns(value))
                .then(|| literal::spelling(value).map_or_else(|| literal::plain(value), Value::from))
        };
        let (answer, column) = (answer.map(Value::from), self.fields.get(Field::Output).and_then(reference));
        let answer = match self.fields.named("answer").and_then(|given| reference(given.1)) {
            _ if self.choices.is_some() => answer.or(column),
            _ if self.fields.is_chosen(Field::Output) => column.or(answer),
            given => given.or(answer).or(column),
        };
        self.columns.extend(answer.map(|answer| ("answer".into(), answer)));
        Ok(exchange)
    }

    fn missing(&self, what: &str, field: &str) -> String {
        format!(
            "no {what}; the columns are {}. Add it, or name its column, as in --columns {field}=COLUMN",
            self.fields.list_columns()
        )
    }

    fn part(&mut self, field: Field) -> Result<Option<Part>, String> {
        let Some((name, value)) = self.fields.column(field) else { return Ok(None) };
        self.shape.push(name);
        let part = if field == Field::Messages || !value.is_string() && holds_turns(value) {
            turns::read(value, self.context, self.diagnostics).map(Part::Turns)
        } else {
            cell::text(value).map(Part::Text).map_err(|cause| match value {
                Value::Array(_) | Value::Object(_) if !literal::is_opaque(value) => {
                    let inner = path_to_text(value);
                    format!("{cause}; name a part of it, as in --columns {field}={name}{inner}")
                }
                _ => cause,
            })
        };
        part.map(Some).map_err(|cause| format!("`{name}` {cause}"))
    }

    /// The row's one answer. Where that is the number of a choice, the choice.
    fn answer(&mut self) -> Result<Option<Part>, String> {
        let part = self.part(Field::Output)?;
        let counted = self.choices.as_ref().zip(self.fields.get(Field::Output));
        let choice = counted.map(|(choices, answer)| choices.counted(answer)).transpose()?;
        Ok(choice.flatten().map(Part::Text).or(part))
    }

    /// `answer` after the row's reasoning, in the template's own form or else in a think block.
    fn with_reasoning(&mut self, answer: Part, is_chat: bool) -> Part {
        let (Part::Text(text), Some(Value::String(reasoning))) = (&answer, self.fields.get(Field::Reasoning))
        else {
            return answer;
        };
        self.take(Field::Reasoning);
        if text.contains(reasoning.trim()) {
            answer
        } else if is_chat && self.context.tokenizer.template.prints_reasoning() {
            Part::Turns(vec![Message::assistant(text).with_reasoning(reasoning)])
        } else {
            Part::Text(format!("<think>\n{}\n</think>\n\n{text}", reasoning.trim()))
        }
    }

    fn prompt(&mut self, lead: Field) -> Result<Part, String> {
        let mut text = match self.part(lead)?.ok_or_else(|| self.missing("prompt", "question"))? {
            Part::Text(text) => text,
            turns => return Ok(turns),
        };
        let is_plain = matches!(lead, Field::Prompt | Field::Text);
        if text.is_empty() || !is_plain && text.trim().is_empty() {
            return Err(format!(
                "the {} is empty; fill it in or remove the row",
                if is_plain { Field::Prompt } else { lead }
            ));
        }
        if self.shape.len() + 1 < self.fields.row.len() || !self.has(Field::Output) {
            self.complete(lead, &mut text)?;
        }
        // Only a chat has a place for these. A row whose cell is empty must have the form of the others.
        let is_chat_column = |name: &String| match Field::of_column(name) {
            Some(Field::System | Field::History | Field::Tools) => {
                !self.fields.overrides.is_some_and(|columns| columns.reads(name))
            }
            _ => false,
        };
        let is_chosen = |field| self.fields.is_chosen(field);
        if is_plain
            && !self.fields.row.keys().any(is_chat_column)
            && ![Field::System, Field::History, Field::Tools].into_iter().any(is_chosen)
        {
            return Ok(Part::Text(text));
        }
        let mut turns = self.history()?;
        turns.push(Message::user(text));
        Ok(Part::Turns(turns))
    }

    /// Adds to a prompt the columns that plainly belong to it: its input, its question and its choices.
    fn complete(&mut self, lead: Field, text: &mut String) -> Result<(), String> {
        let is_plain = matches!(lead, Field::Prompt | Field::Text);
        let start = text.clone();
        let mut more = Vec::new();
        if lead != Field::Input && (!is_plain || self.fields.get(Field::Input).is_some_and(Value::is_string))
        {
            more.extend(
                self.take_text(Field::Input)?.filter(|input| !is_plain || !start.contains(input.trim())),
            );
        }
        let question = (lead == Field::Instruction).then_some(Field::Question);
        let passage = (lead != Field::Text && !self.has(Field::Input)).then_some(Field::Text);
        for field in [passage, question].into_iter().flatten() {
            // One that has the prompt in it is another form of the row.
            let cell = self.fields.get(field).and_then(Value::as_str).map(str::trim);
            if cell.is_some_and(|cell| {
                !cell.contains(start.trim())
                    && !start.contains(cell)
                    && more.iter().all(|input| !input.contains(cell))
            }) {
                more.extend(self.take_text(field)?);
            }
        }
        more.iter().for_each(|part| text.extend(["\n\n", part]));

        if let Some(choices) = self.fields.get(Field::Choices).and_then(Choices::read) {
            self.take(Field::Choices);
            if !choices.are_in(text) {
                text.extend(["\n\n", &choices.lines()]);
                self.choices = Some(choices);
            }
        } else if let Some((name, value)) = self.fields.column(Field::Choices) {
            // In a form of the file's own, but no less a part of the question.
            match value.as_str().filter(|_| !unread::is_empty(value)) {
                Some(choices) if !text.contains(choices.trim()) => text.extend(["\n\n", choices]),
                Some(_) => {}
                None => return Ok(()),
            }
            self.others.push(name);
        }
        Ok(())
    }

    /// The earlier rounds of an instruction row, as pairs of question and answer.
    fn history(&mut self) -> Result<Vec<Message>, String> {
        let Some(history) = self.take(Field::History).filter(|history| *history != "") else {
            return Ok(Vec::new());
        };
        let rounds = cell::structured(history)
            .ok()
            .and_then(|rounds| serde_json::from_value(rounds.into_owned()).ok());
        let rounds: Vec<(String, String)> =
            rounds.ok_or("`history` should be a list of [question, answer] pairs")?;
        Ok(rounds
            .into_iter()
            .flat_map(|(question, answer)| [Message::user(question), Message::assistant(answer)])
            .collect())
    }

    fn note_unused_system_prompt(&mut self) {
        self.diagnostics
            .warnings
            .extend(self.context.options.system_prompt.as_ref().map(|_| WarningKind::SystemPromptUnused));
    }

    fn exchange(&mut self, prompt: Option<Part>, mut answers: Vec<Part>) -> Result<Exchange, String> {
        let repeated = implicit_prompt(&mut answers, prompt.is_none());
        if repeated.is_some() {
            // It takes the place of the row's own prompt, and of all that was added to that.
            self.others.clear();
        }
        let prompt = repeated.or(prompt);
        let texts = answers
            .iter()
            .map(|answer| if let Part::Text(text) = answer { Some(text.clone()) } else { None });
        let turns = match (
            prompt.ok_or_else(|| self.missing("prompt", "question"))?,
            texts.collect::<Option<Vec<_>>>(),
        ) {
            (Part::Text(prompt), Some(answers)) => {
                self.note_unused_system_prompt();
                return Ok(Exchange::Plain { prompt, answers });
            }
            (Part::Text(prompt), None) => vec![Message::user(prompt)],
            (Part::Turns(turns), _) => turns,
        };
        let as_turns = |answer| match answer {
            Part::Text(text) => vec![Message::assistant(text)],
            Part::Turns(turns) => turns,
        };
        let (mut prompt, mut answers): (_, Vec<_>) =
            (self.chat(turns)?, answers.into_iter().map(as_turns).collect());
        tools::remove_padding(
            &mut prompt.tools,
            prompt.messages.iter_mut().chain(answers.iter_mut().flatten()),
        );
        Ok(Exchange::Templated { prompt, answers })
    }

    /// `messages`, with the system prompt, the tools and the variables that the row and the options add.
    fn chat(&mut self, mut messages: Vec<Message>) -> Result<Chat, String> {
        let first = messages.first().ok_or("the chat has no turns; add some or remove the row")?;
        let has_system = matches!(first.role(), "system" | "developer");
        let own = if has_system { None } else { self.take_text(Field::System)? };
        if self.context.options.system_prompt.is_some() && (has_system || own.is_some()) {
            self.note_unused_system_prompt();
        }
        if !has_system && let Some(system) = own.or_else(|| self.context.options.system_prompt.clone()) {
            messages.insert(0, Message::system(system));
        }

        let mut chat = Chat::new(messages);
        if let Some((name, value)) = self.fields.column(Field::Tools) {
            self.others.push(name);
            chat.tools = tools::list(value).map_err(|cause| format!("`{name}` {cause}"))?;
            // ShareGPT and OpenAI's older form list bare functions, and templates expect each inside a tool.
            let is_sharegpt =
                self.fields.column(Field::Messages).is_some_and(|(name, _)| same_name(name, "conversations"));
            if is_sharegpt || same_name(name, "functions") {
                for tool in chat.tools.iter_mut().filter(|tool| tool.get("function").is_none()) {
                    *tool = json!({"type": "function", "function": tool.take()});
                }
            }
        }
        if let Some(variables) = self.take(Field::Variables) {
            let objects = tools::list(&literal::plain(variables))
                .map_err(|cause| format!("`chat_template_kwargs` {cause}"))?;
            chat.variables = objects.iter().filter_map(Value::as_object).flat_map(Map::clone).collect();
        }
        Ok(chat)
    }
}

/// The steps to the first text inside `value`, as in `.text.0`.
fn path_to_text(value: &Value) -> String {
    let first = match value {
        Value::Array(items) => items.first().map(|item| ("0", item)),
        Value::Object(entries) => {
            let text = entries.iter().find(|(_, item)| item.is_string() || item[0].is_string());
            text.or(entries.iter().next()).map(|(key, item)| (key.as_str(), item))
        }
        _ => None,
    };
    first.map_or(String::new(), |(step, item)| format!(".{step}{}", path_to_text(item)))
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
