//! How a base model learns to end its turn.
//!
//! A chat template closes an answer with a marker, such as `<|im_end|>`. A base model may never have seen
//! it, and then no adapter on the layers can make it likely. Nor would a server stop at it, since the
//! model's generation config lists only its EOS. So where the marker comes next, the model is taught to
//! give its own EOS. Prompts and earlier turns keep the marker, as they do in every server.

use super::model::ModelSource;
use super::record::TurnEnd;

impl ModelSource {
    /// The tokens at which the checkpoint itself says to stop, with the tokenizer's EOS first.
    pub fn own_stop_tokens(&self) -> Vec<u32> {
        self.tokenizer.eos_token().into_iter().chain(self.config.stop_tokens.clone()).collect()
    }

    /// What the model needs, if anything. The rows of `trained` tokens are learnt, so those stay as they are.
    /// An adapter that `has_begun` may have learnt any marker that its base is able to produce.
    pub fn needed_turn_end(&self, untrained: &[u32], trained: &[u32], has_begun: bool) -> Option<TurnEnd> {
        let own = self.own_stop_tokens();
        let is_usable = |token: &u32| !untrained.contains(token) && self.check_token(*token).is_ok();
        let eos = own.iter().copied().find(is_usable)?;
        let mut markers = self.tokenizer.stop_tokens().to_vec();
        markers.retain(|token| untrained.contains(token) || !has_begun && !own.contains(token));
        markers.retain(|token| !trained.contains(token));
        (!markers.is_empty()).then_some(TurnEnd { markers, eos })
    }
}
