//! What an adapter trains in the embedding and the head, and so which tokens it can learn.

use lora::{LinearShape, LoraConfig};

use crate::Result;

pub(crate) struct TrainedTables {
    /// The tokens whose rows are trained one by one.
    rows: Vec<u32>,
    embedding_has_factors: bool,
    head_has_factors: bool,
    is_head_whole: bool,
}

impl TrainedTables {
    /// `layers` are a model's, with the embedding and the head last.
    pub fn of(lora: &LoraConfig, layers: &[LinearShape]) -> Result<Self> {
        let (extent, head) = (lora.extent(layers)?, layers.len() - 1);
        Ok(Self {
            rows: [extent.config.embedding_tokens, extent.config.head_tokens].concat(),
            embedding_has_factors: extent.ranks[head - 1] > 0,
            head_has_factors: extent.ranks[head] > 0,
            is_head_whole: extent.is_whole[head],
        })
    }

    /// Those of `tokens` whose rows are trained.
    pub fn with_own_rows(&self, tokens: &[u32]) -> Vec<u32> {
        tokens.iter().copied().filter(|token| self.is_head_whole || self.rows.contains(token)).collect()
    }

    /// Whether training can make `token` likelier than others whose rows are the same.
    pub fn can_produce(&self, token: u32) -> bool {
        self.head_has_factors || self.is_head_whole || self.rows.contains(&token)
    }

    /// Has the rows of `tokens` trained too, where nothing else changes them.
    pub fn add_rows(&self, lora: &mut LoraConfig, tokens: &[u32]) {
        lora.head_tokens.extend(tokens);
        if !self.embedding_has_factors {
            lora.embedding_tokens.extend(tokens);
        }
    }
}
