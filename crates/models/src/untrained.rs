//! Special tokens that a model was evidently never trained on.
//!
//! Tokens that never occur all get the same push, so their rows of the head end up pointing the same way, and no
//! adapter on the layers can make one of them likelier than another. Their rows of the embedding get no gradient
//! at all, and may fade away under weight decay.

use std::convert::Infallible;
use std::path::Path;

use kernels::{Kernels, to_floats};

use crate::checkpoint::Checkpoint;
use crate::{Error, Model, ModelConfig};

/// SmolLM2-135M's turn markers have cosines of 0.9998 with unused tokens, and 0.993 once it is instruct-tuned.
const ALIKE: f32 = 0.999;
/// A row this much shorter than is usual has only ever decayed.
const FADED: f32 = 0.02;

#[derive(PartialEq)]
enum Table {
    Embedding,
    Head,
}

/// `rows` gives the rows of some tokens, one after another.
fn find<E>(
    config: &ModelConfig,
    special: &[u32],
    mut rows: impl FnMut(Table, &[u32]) -> Result<Vec<f32>, E>,
) -> Result<Vec<u32>, E> {
    let (vocabulary, width) = (config.vocabulary as u32, config.hidden);
    let special: Vec<u32> = special.iter().copied().filter(|token| *token < vocabulary).collect();
    if special.is_empty() {
        return Ok(special);
    }
    let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
    let sample: Vec<u32> = (0..vocabulary).step_by(vocabulary.div_ceil(256) as usize).collect();
    let usual = rows(Table::Embedding, &sample)?;
    let usual = dot(&usual, &usual) / sample.len() as f32;

    let (inputs, outputs) = (rows(Table::Embedding, &special)?, rows(Table::Head, &special)?);
    let outputs: Vec<_> = outputs.chunks(width).map(|row| (row, dot(row, row).sqrt())).collect();
    let is_untrained = |index: usize| {
        let (input, (own, length)) = (&inputs[index * width..][..width], outputs[index]);
        let is_twin =
            |other: usize| other != index && dot(own, outputs[other].0) > ALIKE * length * outputs[other].1;
        dot(input, input) < FADED * FADED * usual || (0..special.len()).any(is_twin)
    };
    Ok((0..special.len()).filter(|index| is_untrained(*index)).map(|index| special[index]).collect())
}

impl<B: Kernels> Model<B> {
    /// Those of the `special` tokens that the model was evidently never trained on.
    pub fn untrained_tokens(&self, special: &[u32]) -> Vec<u32> {
        let Ok(tokens) = find::<Infallible>(&self.config, special, |table, tokens| {
            Ok(to_floats(match table {
                Table::Embedding => self.embedding.look_up(tokens, self.dtype()),
                Table::Head => self.head.decode(self.dtype()).select(0, self.token_ids(tokens)),
            }))
        });
        tokens
    }
}

impl ModelConfig {
    /// The same as [`Model::untrained_tokens`], from a few rows of the checkpoint in `folder`.
    pub fn untrained_tokens(&self, folder: &Path, special: &[u32]) -> Result<Vec<u32>, Error> {
        let mut checkpoint = Checkpoint::open(folder)?;
        find(self, special, |table, tokens| {
            let is_own_head = table == Table::Head && checkpoint.has(&self.head.tensor_name());
            let table = if is_own_head { &self.head } else { &self.embedding };
            let mut values = Vec::new();
            for token in tokens {
                let row = checkpoint.read_slice(&table.tensor_name(), &table.dims, *token as usize)?;
                values.extend(row.iter::<f32>());
            }
            Ok(values)
        })
    }
}
