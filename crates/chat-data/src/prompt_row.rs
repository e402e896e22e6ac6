//! What a bare prompt keeps of its row, for rewards and tools that want more than its tokens.

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::cell::holds_turns;
use crate::message::MASKED_BYTES;
use crate::row::{Content, Exchange, Row};
use crate::{Conversation, literal};

/// The column under which it is stored.
const STORED_AS: &str = "\0prompt";

/// A prompt before its template and its tokenizer. A row of token ids has neither text nor turns.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct PromptRow {
    /// A plain prompt.
    pub text: Option<String>,
    /// A chat.
    pub conversation: Option<Conversation>,
    /// The columns that [`Example::columns`](crate::Example::columns) lacks or has renamed, such as `question`.
    pub columns: Map<String, Value>,
}

impl PromptRow {
    /// Adds to the columns of `row`, which was read from `cells`.
    pub(crate) fn store(row: &mut Row, cells: &Map<String, Value>) {
        let mut kept = Self::default();
        match &row.content {
            Content::Exchange(Exchange::Plain { prompt, .. }) => kept.text = Some(prompt.clone()),
            Content::Exchange(Exchange::Templated { prompt, .. }) => {
                let turn = |message: &crate::Message| {
                    let fields = message.fields.iter().filter(|(name, _)| *name != MASKED_BYTES);
                    fields.map(|(name, value)| (name.clone(), literal::plain(value))).collect::<Value>()
                };
                kept.conversation = Some(Conversation {
                    messages: prompt.messages.iter().map(turn).collect(),
                    tools: prompt.tools.iter().map(literal::plain).collect(),
                    variables: prompt.variables.clone(),
                });
            }
            _ => return,
        }
        // A name with a brace is a template of `--columns`.
        let lacking = cells.iter().filter(|(name, value)| {
            !(row.columns.contains_key(*name)
                || *name == "prompt"
                || name.contains('{')
                || holds_turns(value))
        });
        kept.columns = lacking.map(|(name, value)| (name.clone(), literal::plain(value))).collect();
        row.columns.insert(STORED_AS.into(), json!(kept));
    }

    /// Takes it out of the columns that it was stored in.
    pub(crate) fn take(columns: &mut Map<String, Value>) -> Self {
        columns.shift_remove(STORED_AS).and_then(|kept| serde_json::from_value(kept).ok()).unwrap_or_default()
    }
}
