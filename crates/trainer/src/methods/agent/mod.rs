//! Completions of several turns, between which tools run.

mod environment;
mod world;

use std::collections::BTreeMap;
use std::rc::Rc;

use chat_data::{ChatTokenizer, Conversation, Dataset, Example, SpecialTokens, ToolCall};
use objectives::Metrics;
use serde_json::{Value, json};

pub(crate) use environment::EnvironmentFactory;
pub use environment::{Environment, ToolError};

use super::episode::{Episode, Opening};
use super::user_code::UserCode;
use crate::verbs::Turn;
use crate::{Error, Result, TrainConfig, Trainer};
use world::{Call, Output, World};

pub(super) const CALLS: &str = "tools/call_frequency";
pub(super) const FAILURES: &str = "tools/failure_frequency";
/// The share of completions that ended because their tools' results left no room.
pub(super) const OVERLONG: &str = "tools/overlong_frequency";
/// Ends an output that was too long.
const CUT: &str = " [cut off]";

/// What follows a turn.
pub(super) enum Next {
    /// The model goes on after these tokens.
    Results(Vec<u32>),
    End,
}

/// What a completion has done with its tools.
#[derive(Clone, Copy, Default)]
struct Tally {
    rounds: usize,
    calls: usize,
    failures: usize,
    is_overlong: bool,
}

pub(super) struct Agent<'a> {
    world: World<'a>,
    tools: Vec<Value>,
    most_rounds: usize,
    most_characters: usize,
    longest_prompt: usize,
    /// For each of the rollout's episodes.
    tallies: Vec<Tally>,
    /// The calls of each episode that is paused, with their tools' names.
    waiting: BTreeMap<usize, Vec<(String, Call)>>,
}

/// The limit on a prompt's tokens, with its tools and its environment's observation.
pub(super) fn longest_prompt(config: &TrainConfig) -> usize {
    config.objective.grpo.max_prompt_length.unwrap_or(config.data.max_length)
}

impl<'a> Agent<'a> {
    /// `None` if the run has neither tools nor an environment.
    pub fn new(
        config: &TrainConfig,
        code: Option<Rc<UserCode>>,
        factory: Option<EnvironmentFactory<'a>>,
    ) -> Result<Option<Self>> {
        let options = &config.objective.grpo;
        let world = match (code.filter(|_| options.has_tools()), factory) {
            (None, None) => return Ok(None),
            (Some(code), None) => World::Python(code),
            (None, Some(factory)) => World::of_factory(factory),
            (Some(_), Some(_)) => {
                return Err(Error::Misuse(
                    "`with_environment` does not go with `tools` or `environment`".into(),
                ));
            }
        };
        Ok(Some(Self {
            tools: world.tools(),
            world,
            most_rounds: options.max_tool_calling_iterations.unwrap_or(usize::MAX),
            most_characters: options.max_tool_output,
            longest_prompt: longest_prompt(config),
            tallies: Vec::new(),
            waiting: BTreeMap::new(),
        }))
    }

    /// The row's chat with the tools, and with `observation` after its last turn's text.
    fn opening(
        &self,
        row: &Example,
        observation: Option<&str>,
        tokenizer: &ChatTokenizer,
    ) -> Result<Opening> {
        let Some(mut chat) = row.prompt.conversation.clone() else {
            let cause =
                format!("{} is no chat, and tools need one; add --columns question=prompt", row.origin);
            return Err(Error::option("dataset", cause));
        };
        chat.tools.clone_from(&self.tools);
        if let Some((last, observation)) = chat.messages.last_mut().zip(observation) {
            last["content"] = format!("{}{observation}", last["content"].as_str().unwrap_or_default()).into();
        }
        let tokens = tokenizer.conversation_prompt(&chat)?;
        if tokens.len() > self.longest_prompt {
            let (row, count) = (&row.origin, tokens.len());
            let cause =
                format!("with its tools and environment, the prompt of {row} has {count} tokens; raise this");
            return Err(Error::option("max-prompt-length", cause));
        }
        Opening::new(tokens, Some(chat), tokenizer)
    }

    /// Refuses a template that could not carry the calls and their results, and rows that do not fit.
    pub fn check(&self, dataset: &Dataset, tokenizer: &ChatTokenizer) -> Result<()> {
        if let Some(tool) = self.tools.first() {
            const OUTPUT: &str = "Zq7Output";
            let refuse =
                |cause: String| Error::option("chat-template", format!("{cause}; give one that does"));
            tokenizer.reply_parser(&[], &self.tools).map_err(|cause| refuse(cause.to_string()))?;
            let mut chat = Conversation::default();
            chat.tools.clone_from(&self.tools);
            let results = [(tool["function"]["name"].as_str().unwrap_or_default().into(), OUTPUT.into())];
            let tokens = tokenizer.tool_results(&chat, &results, tokenizer.stop_tokens())?;
            if !tokenizer.decode(&tokens, SpecialTokens::Keep)?.contains(OUTPUT) {
                return Err(refuse("this model's chat template does not print a tool's output".into()));
            }
        }
        dataset.examples().try_for_each(|row| self.opening(&row, None, tokenizer).map(drop))
    }

    /// Begins a rollout, and gives its episodes their prompts.
    pub fn open(&mut self, episodes: &mut [Episode], seeds: &[u64], tokenizer: &ChatTokenizer) -> Result<()> {
        (self.tallies, self.waiting) = (vec![Tally::default(); episodes.len()], BTreeMap::new());
        let observations = self.world.reset(episodes, seeds)?;
        for (index, observation) in observations.iter().enumerate() {
            let row = &episodes[index].row;
            let twin = index.checked_sub(1).filter(|before| {
                Rc::ptr_eq(&episodes[*before].row, row) && observations[*before] == *observation
            });
            episodes[index].prompt = match twin {
                Some(twin) => Rc::clone(&episodes[twin].prompt),
                None => Rc::new(self.opening(row, observation.as_deref(), tokenizer)?),
            };
        }
        Ok(())
    }

    /// Reads a `turn` that is not yet among the episode's tokens. Returns whether it has started any calls.
    pub fn take_turn(
        &mut self,
        episode: &mut Episode,
        turn: &Turn,
        tokenizer: &ChatTokenizer,
    ) -> Result<bool> {
        let context =
            if episode.written.tokens.is_empty() { &episode.prompt.tokens } else { &episode.written.tokens };
        let tokens = &turn.completion.tokens;
        let spoken = &tokens[..tokens.len() - usize::from(turn.has_stop_token)];
        let reply = tokenizer.read_reply(context, spoken, &self.tools)?;
        episode.written.turns.push(reply.to_turn());
        if !reply.calls.is_empty() {
            // Or a model would be rewarded for an answer that it only passed to a tool.
            episode.written.text.clone_from(&reply.content);
        }
        let tally = &mut self.tallies[episode.number];
        if reply.calls.is_empty() || !turn.has_stop_token || tally.rounds == self.most_rounds {
            return Ok(false);
        }
        (tally.rounds, tally.calls) = (tally.rounds + 1, tally.calls + reply.calls.len());
        let start = |call: &ToolCall| {
            let started = match self.tools.iter().any(|tool| tool["function"]["name"] == call.name) {
                true => self.world.start(episode.number, call),
                false => Call::Done(Output::failure(&format!("Tool {} not found.", call.name))),
            };
            (call.name.clone(), started)
        };
        let calls = reply.calls.iter().map(start).collect();
        self.waiting.insert(episode.number, calls);
        Ok(true)
    }

    /// Adds their results to the episodes whose calls are all done. `longest` is the limit on an episode's tokens.
    pub fn collect(
        &mut self,
        episodes: &mut [Episode],
        trainer: &Trainer,
        longest: usize,
    ) -> Result<Vec<(usize, Next)>> {
        let mut due = Vec::new();
        for (number, mut calls) in std::mem::take(&mut self.waiting) {
            if !calls
                .iter_mut()
                .try_fold(true, |all, (_, call)| self.world.poll(call).map(|done| all && done))?
            {
                self.waiting.insert(number, calls);
                continue;
            }
            let (episode, tally, mut results) =
                (&mut episodes[number], &mut self.tallies[number], Vec::new());
            for (name, call) in calls {
                let Call::Done(Output { mut text, failed }) = call else { unreachable!("all are done") };
                if let Some((end, _)) = text.char_indices().nth(self.most_characters) {
                    text.replace_range(end.., CUT);
                }
                tally.failures += usize::from(failed);
                results.push((name, text));
            }
            let chat = episode.prompt.conversation.as_ref().expect("only chats are opened");
            let tokens =
                trainer.tokenizer().tool_results(chat, &results, trainer.tokenizer().stop_tokens())?;
            let span = episode.written.tokens.len()..episode.written.tokens.len() + tokens.len();
            tally.is_overlong = span.end >= longest;
            if tally.is_overlong {
                due.push((number, Next::End));
                continue;
            }
            let turn = |(name, text)| json!({"role": "tool", "name": name, "content": text});
            episode.written.turns.extend(results.into_iter().map(turn));
            episode.written.tokens.extend(&tokens);
            episode.written.tool_spans.push(span);
            due.push((number, Next::Results(tokens)));
        }
        Ok(due)
    }

    /// Ends an episode.
    pub fn close(&mut self, episode: &mut Episode, metrics: &mut Metrics) {
        episode.environment_reward = self.world.reward(episode.number);
        let Tally { calls, failures, is_overlong, .. } = self.tallies[episode.number];
        metrics.record(CALLS, calls as f64);
        metrics.add(FAILURES, failures as f64, calls as f64);
        metrics.record(OVERLONG, f64::from(is_overlong));
    }
}
