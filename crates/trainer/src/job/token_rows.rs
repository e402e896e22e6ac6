//! The tokens whose rows of the embedding and the head a run trains.

use chat_data::{ChatTokenizer, LossOn, Message};
use lora::LoraConfig;

use super::Job;
use crate::inputs::{ModelSource, TrainedTables, TurnEnd};
use crate::{Error, Result};

/// The examples that are searched for tokens which the model cannot produce.
const SEARCHED_EXAMPLES: usize = 20_000;

impl Job {
    /// Those that `--trainable-tokens` names. Each word is a token's number, or its text.
    fn named_tokens(&self, tokenizer: &ChatTokenizer) -> Result<Vec<u32>> {
        let (mut ids, opening) = (Vec::new(), tokenizer.encode("")?);
        for word in &self.config.lora.trainable_tokens {
            let encoded = tokenizer.encode(word)?;
            // The BOS that `encode` may add is not part of the word, unless it is all of it.
            let own = encoded.strip_prefix(&opening[..]).filter(|own| !own.is_empty()).unwrap_or(&encoded);
            let id = match (word.parse(), own) {
                (Ok(id), _) | (_, &[id]) if !word.is_empty() => id,
                _ => {
                    let cause = format!("{word:?} is {} tokens, not one", own.len());
                    return Err(Error::option("trainable-tokens", cause));
                }
            };
            if !ids.contains(&id) {
                ids.push(id);
            }
        }
        Ok(ids)
    }

    /// See [`ModelSource::needed_turn_end`]. Where the model or a teacher chose the tokens that it learns from, none
    /// may stand for another.
    pub fn turn_end(
        &self,
        source: &ModelSource,
        untrained: &[u32],
        tables: &TrainedTables,
        has_begun: bool,
    ) -> Option<TurnEnd> {
        let trained = tables.with_own_rows(source.tokenizer.stop_tokens());
        source
            .needed_turn_end(untrained, &trained, has_begun)
            .filter(|_| self.workload.sampling.is_none() && self.workload.teaching.is_none())
    }

    /// Those of the model's `untrained` tokens that the answers hold, and that it cannot produce unless the adapter
    /// gets rows for them.
    pub fn unlearnable_tokens(
        &self,
        tokenizer: &ChatTokenizer,
        untrained: &[u32],
        tables: &TrainedTables,
        turn_end: Option<&TurnEnd>,
    ) -> Vec<u32> {
        let (mut sought, mut found) = (untrained.to_vec(), Vec::new());
        sought.retain(|token| {
            !tables.can_produce(*token) && turn_end.is_none_or(|end| !end.markers.contains(token))
        });
        // The markers that open a turn are then in the loss, and the model never has to write them.
        if self.config.data.loss_on == LossOn::All {
            let opening = tokenizer.prompt(&[Message::user("Hi")]).unwrap_or_default();
            sought.retain(|token| !opening.contains(token) || tokenizer.stop_tokens().contains(token));
        }
        for index in (0..self.train.len()).step_by(self.train.len().div_ceil(SEARCHED_EXAMPLES)) {
            if sought.is_empty() {
                break;
            }
            let sequence = self.train.example(index).sequence;
            let learnt = sequence.tokens().iter().zip(sequence.supervised()).skip(1);
            for (token, _) in learnt.filter(|(_, is_supervised)| **is_supervised) {
                found.extend(sought.binary_search(token).map(|place| sought.remove(place)));
            }
        }
        found.sort_unstable();
        found
    }

    /// The options over the settings of `base`, or of a new adapter, before any rows that the answers turn out to need.
    pub fn asked_adapter(&self, source: &ModelSource, base: Option<LoraConfig>) -> Result<LoraConfig> {
        let (options, tokens) = (&self.config.lora, self.named_tokens(&source.tokenizer)?);
        let mut lora = base.map_or_else(|| options.config(), |base| options.over(base))?;
        if !tokens.is_empty() {
            (lora.embedding_tokens, lora.head_tokens) = (tokens.clone(), tokens);
        }
        lora.new_tokens.clone_from(&source.new_tokens);
        Ok(lora)
    }

    /// The same with those rows, as far as the weights are at hand to tell.
    pub fn foreseen_adapter(&self, source: &ModelSource) -> Result<LoraConfig> {
        let (mut lora, special) = (self.asked_adapter(source, None)?, source.tokenizer.added_tokens());
        let tables = TrainedTables::of(&lora, &source.config.footprint().linears)?;
        // Faults in the weights are left for their loader to name.
        let untrained =
            source.weights_at_hand().map(|folder| source.config.untrained_tokens(&folder, &special));
        let untrained = untrained.and_then(Result::ok).unwrap_or_default();
        let turn_end = self.turn_end(source, &untrained, &tables, false);
        tables.add_rows(
            &mut lora,
            &self.unlearnable_tokens(&source.tokenizer, &untrained, &tables, turn_end.as_ref()),
        );
        Ok(lora)
    }
}
