//! How a base model learns to end its turn.
//!
//! A chat template closes an answer with a marker, such as `<|im_end|>`. A base model may never have seen
//! it, and then no adapter on the layers can make it likely. Nor would a server stop at it, since the
//! model's generation config lists only its EOS. So where the marker comes next, the model is taught to
//! give its own EOS. Prompts and earlier turns keep the marker, as they do in every server.

use std::path::Path;

use chat_data::{Dataset, SpecialTokens};
use serde_json::json;

use super::Trainer;
use crate::Result;
use crate::inputs::TurnEnd;
use crate::stored::read_json;

/// The examples that are searched for tokens which the model cannot produce.
const SEARCHED_EXAMPLES: usize = 20_000;

impl Trainer {
    pub(crate) fn untrained_tokens(&self) -> Vec<u32> {
        self.engine.untrained_tokens(&self.tokenizer().added_tokens())
    }

    /// The tokens at which the checkpoint itself says to stop, with the tokenizer's EOS first.
    fn own_stop_tokens(&self) -> Vec<u32> {
        self.tokenizer().eos_token().into_iter().chain(self.source.config.stop_tokens.clone()).collect()
    }

    /// What the model needs, if anything. The rows of `trained` tokens are learnt, so those stay as they are.
    /// An adapter that `has_begun` may have learnt any marker that its base is able to produce.
    pub(crate) fn needed_turn_end(&self, trained: &[u32], has_begun: bool) -> Option<TurnEnd> {
        let (own, untrained) = (self.own_stop_tokens(), self.untrained_tokens());
        let is_usable = |token: &u32| !untrained.contains(token) && self.source.check_token(*token).is_ok();
        let eos = own.iter().copied().find(is_usable)?;
        let mut markers = self.tokenizer().stop_tokens().to_vec();
        markers.retain(|token| untrained.contains(token) || !has_begun && !own.contains(token));
        markers.retain(|token| !trained.contains(token));
        (!markers.is_empty()).then_some(TurnEnd { markers, eos })
    }

    /// The tokens that `dataset`'s answers hold, and that the model cannot produce unless their rows are trained.
    pub(crate) fn unlearnable_tokens(&self, dataset: &Dataset) -> Vec<u32> {
        let (mut untrained, mut found) = (self.untrained_tokens(), Vec::new());
        untrained.retain(|token| self.source.turn_end.iter().all(|end| !end.markers.contains(token)));
        for index in (0..dataset.len()).step_by(dataset.len().div_ceil(SEARCHED_EXAMPLES)) {
            if untrained.is_empty() {
                break;
            }
            let sequence = dataset.example(index).sequence;
            let learnt = sequence.tokens().iter().zip(sequence.supervised()).skip(1);
            for (token, _) in learnt.filter(|(_, is_supervised)| **is_supervised) {
                found.extend(untrained.binary_search(token).map(|place| untrained.remove(place)));
            }
        }
        found.sort_unstable();
        found
    }

    /// Tells the readers of an adapter's `folder`, which has its tokenizer, where an answer ends.
    pub(crate) fn save_stop_tokens(&self, folder: &Path) -> Result<()> {
        let (own, markers) = (self.own_stop_tokens(), self.tokenizer().stop_tokens());
        let mut stops = [markers, &own].concat();
        stops.sort_unstable();
        stops.dedup();
        let write = |name: &str, settings| {
            tensor_file::write_atomically(&folder.join(name), format!("{settings:#}\n").as_bytes())
        };
        if !stops.is_empty() {
            write("generation_config.json", json!({"eos_token_id": stops}))?;
        }
        // A marker whose row was trained is what ends this model's turns, whatever ended its base's.
        let trained =
            self.engine.adapter().map(|adapter| adapter.config.embedding_tokens).unwrap_or_default();
        if let Some(marker) = markers.iter().find(|token| trained.contains(token) && !own.contains(token)) {
            let mut settings = read_json(&folder.join("tokenizer_config.json"))?;
            settings["eos_token"] = self.tokenizer().decode(&[*marker], SpecialTokens::Keep)?.into();
            write("tokenizer_config.json", settings)?;
        }
        Ok(())
    }
}
