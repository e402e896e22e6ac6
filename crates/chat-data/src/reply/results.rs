//! The two sides of a turn with tools: the model's calls, and the tokens that bring it their results.

use serde_json::{Value, json};

use super::{ReplyPart, ToolCall};
use crate::message::{Chat, Message};
use crate::template::{Ending, Turn};
use crate::{ChatTokenizer, Conversation, DataError, Result, SpecialTokens};

/// Shows where a sample call is in a rendering.
const ARGUMENT: &str = "Zq7Argument";

/// One of the model's turns, taken apart.
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct Reply {
    /// The think block that opens it.
    pub reasoning: String,
    /// The rest of its text, without the calls.
    pub content: String,
    /// What it asks to have called.
    pub calls: Vec<ToolCall>,
}

impl Reply {
    /// As a chat's turn, in the form that transformers parses a response into.
    pub fn to_turn(&self) -> Value {
        let mut turn = json!({"role": "assistant", "content": self.content});
        if !self.reasoning.is_empty() {
            turn["reasoning_content"] = self.reasoning.as_str().into();
        }
        if !self.calls.is_empty() {
            let call = |ToolCall { name, arguments }: &ToolCall| json!({"type": "function", "function": {"name": name, "arguments": arguments}});
            turn["tool_calls"] = self.calls.iter().map(call).collect();
        }
        turn
    }
}

impl ChatTokenizer {
    /// Takes apart the `tokens` that the model wrote after `context`, without their stop token.
    pub fn read_reply(&self, context: &[u32], tokens: &[u32], tools: &[Value]) -> Result<Reply> {
        let mut parser = self.reply_parser(context, tools)?;
        let mut stream = self.stream(SpecialTokens::Skip).showing(&parser.markers());
        let text = tokens.iter().map(|token| stream.push(*token)).collect::<Result<String>>()?;
        let mut reply = Reply::default();
        for part in parser.push(&(text + &stream.finish()?)).into_iter().chain(parser.finish()) {
            match part {
                ReplyPart::Reasoning(text) => reply.reasoning += &text,
                ReplyPart::Content(text) => reply.content += &text,
                ReplyPart::Call(call) => reply.calls.push(call),
            }
        }
        Ok(reply)
    }

    /// The tokens between the stop token of a turn with calls and the model's next turn. They hold `results`, each a
    /// tool's name and its output.
    ///
    /// They are cut out of a short chat with the tools and variables of `conversation`. So the turns before them
    /// are never rendered again, and a template that would rewrite those does no harm.
    pub fn tool_results(
        &self,
        conversation: &Conversation,
        results: &[(String, String)],
        stop_tokens: &[u32],
    ) -> Result<Vec<u32>> {
        // Mistral's templates want ids of nine characters.
        let id = |index: usize| format!("call{:05}", index % 100_000);
        let function = json!({"name": results.first().map(|(name, _)| name), "arguments": {"a": ARGUMENT}});
        let mut caller = Message::assistant("");
        caller
            .fields
            .insert("tool_calls".into(), json!([{"type": "function", "id": id(0), "function": function}]));
        let mut turns = vec![Turn::from(&Message::user("Q")), Turn::from(&caller)];
        for (index, (name, output)) in results.iter().enumerate() {
            let mut result = Message::new("tool", output);
            result.fields.extend([("name".into(), json!(name)), ("tool_call_id".into(), json!(id(index)))]);
            turns.push(Turn::from(&result));
        }
        let Conversation { tools, variables, .. } = conversation.clone();
        let text = self.template.bind(&Chat { messages: Vec::new(), tools, variables });
        let text = text.render(&turns, Ending::GenerationPrompt).map_err(DataError::Template)?;
        let tokens = self.tokens(&text).map_err(DataError::Tokenizer)?;
        let stop = text.find(ARGUMENT).and_then(|call| {
            tokens
                .iter()
                .position(|token| token.bytes.start as usize > call && stop_tokens.contains(&token.id))
        });
        let stop = stop.ok_or_else(|| {
            DataError::Template("this model's chat template ends a tool call with no stop token".into())
        })?;
        Ok(tokens[stop + 1..].iter().map(|token| token.id).collect())
    }
}
