//! Sample text, and what some version of the model makes of it. One layer is in memory at a time.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use burn::tensor::{DType, Tensor};
use chat_data::Sequence;
use kernels::{Cpu, Part, Span, Spans, Weight, floats, ops, to_floats};
use lora::LayerKind;
use models::{Layerwise, Matrices, Tokens};
use rayon::prelude::*;

use crate::Result;
use crate::feedback::Feedback;
use crate::fidelity::Prediction;
use crate::matrix::Matrix;
use crate::weights::Weights;

/// The tokens of a probe, unless its fewest sequences have more.
const TOKENS: usize = 2048;
const FEWEST_SEQUENCES: usize = 4;
/// What is kept of a long sequence: its opening, its prompt's end, and its answer's start.
const KEPT_TOKENS: [usize; 3] = [32, 352, 128];
/// The rows of the head that are in memory at a time.
const HEAD_ROWS: usize = 2048;

/// A version of the model: the values of some of a layer's rows, given its index and its matrix.
pub(crate) type Version<'a> = &'a dyn Fn(usize, &Matrix, &[usize]) -> Result<Vec<f32>>;

/// Sequences laid out for a pass. The opening that they all share is in it once.
pub(crate) struct Probe {
    ids: Vec<usize>,
    tokens: Tokens,
    /// The predictions of each sequence's answer.
    pub answers: Vec<usize>,
}

/// The tokens that are kept of `sequence`, each with whether it is part of an answer.
fn shortened(sequence: &Sequence) -> Vec<(u32, bool)> {
    let ([opening, prompt, answer], start) = (KEPT_TOKENS, sequence.prompt_len());
    let all = sequence.tokens().iter().copied().zip(sequence.supervised().iter().copied()).enumerate();
    all.take(start + answer)
        .filter(|(at, _)| *at < opening || at + prompt >= start)
        .map(|(_, own)| own)
        .collect()
}

impl Probe {
    /// As many of `sequences` as fit, from the first. There is none if they have no answer.
    pub fn new(sequences: &[Sequence]) -> Option<Self> {
        let mut sequences: Vec<_> = sequences.iter().map(shortened).collect();
        sequences.retain(|own| own.iter().skip(1).any(|(_, is_answer)| *is_answer));
        let first = sequences.first()?;
        let common =
            |own: &Vec<(u32, bool)>| own.iter().zip(first).take_while(|(a, b)| a == b && !a.1).count();
        let shared = sequences.iter().map(common).min()?;

        let mut ids: Vec<u32> = first[..shared].iter().map(|(id, _)| *id).collect();
        let mut spans = Vec::from_iter((shared > 0).then(|| Span::new(0..shared)));
        let (mut rows, mut answers) = (Vec::new(), Vec::new());
        for own in &sequences {
            let place = ids.len()..ids.len() + own.len() - shared;
            if place.end > TOKENS && answers.len() >= FEWEST_SEQUENCES {
                break;
            }
            ids.extend(own[shared..].iter().map(|(id, _)| id));
            spans.push(Span::new(place.clone()).after(0..shared));
            let before = rows.len();
            let next = (0..shared).chain(place).zip(&own[1..]);
            rows.extend(next.filter(|(_, (_, is_answer))| *is_answer).map(|(row, _)| row as u32));
            answers.push(rows.len() - before);
        }
        // What the rows predict is found from their logits, so the targets are not used.
        let tokens =
            Tokens::new(ids.clone(), Spans::new(spans)).predicting(rows.clone(), vec![0; rows.len()]);
        Some(Self { ids: ids.into_iter().map(|id| id as usize).collect(), tokens, answers })
    }

    pub fn largest_token(&self) -> usize {
        self.ids.iter().copied().max().unwrap_or(0)
    }
}

fn tensor(values: Vec<f32>, width: usize) -> Tensor<Cpu, 2> {
    let rows = values.len() / width;
    floats(values, [rows, width], DType::F32, &Default::default())
}

/// Takes probes through versions of one model.
pub(crate) struct Prober<'a> {
    pub folder: &'a Path,
    pub weights: &'a mut Weights,
    /// Called after each decoder layer.
    pub on_layer: &'a mut dyn FnMut(),
}

impl Prober<'_> {
    fn hidden(
        &mut self,
        probe: &Probe,
        version: Version<'_>,
        on_input: &dyn Fn(&[&str], Tensor<Cpu, 2>),
    ) -> Result<Tensor<Cpu, 2>> {
        let (layers, weights) = (self.weights.layers.clone(), &mut *self.weights);
        let table =
            layers.iter().position(|layer| layer.kind == LayerKind::Embedding).expect("a model has one");
        let embedded = version(table, &weights.matrix(table, 0)?, &probe.ids)?;
        let mut pass = Layerwise::new(self.folder, &probe.tokens, tensor(embedded, layers[table].dims[1]))?;
        pass.replace_vectors(weights.checkpoint.replacements.clone());
        for block in [None].into_iter().chain((0..weights.config.model.layers).map(Some)) {
            let mut matrices = Matrices::new();
            for (index, layer) in layers[..table].iter().enumerate().filter(|(_, own)| own.layer == block) {
                let is_looked_up = block.is_none() && layer.kind != LayerKind::Module;
                let rows = if is_looked_up { probe.ids.clone() } else { (0..layer.dims[0]).collect() };
                let weight = |copy| {
                    Ok(Weight::Dense(tensor(
                        version(index, &weights.matrix(index, copy)?, &rows)?,
                        layer.dims[1],
                    )))
                };
                matrices.insert(layer.name.clone(), (0..layer.copies()).map(weight).collect::<Result<_>>()?);
            }
            if block.is_none() {
                pass = pass.embed_for_layers(matrices)?;
                continue;
            }
            pass = pass.layer(matrices, on_input)?;
            (self.on_layer)();
        }
        Ok(pass.finish()?)
    }

    /// How each linear module can cancel its rounding errors, on inputs like the probe's.
    pub fn feedback(
        &mut self,
        probe: &Probe,
        version: Version<'_>,
    ) -> Result<BTreeMap<String, Arc<Feedback>>> {
        let found = RefCell::new(BTreeMap::new());
        self.hidden(probe, version, &|names, inputs| {
            if let Some(feedback) = Feedback::new(inputs).map(Arc::new) {
                found.borrow_mut().extend(names.iter().map(|name| (name.to_string(), feedback.clone())));
            }
        })?;
        Ok(found.into_inner())
    }

    /// A prediction for each token of the answers. `like` has the predictions whose top tokens are asked about.
    pub fn predict(
        &mut self,
        probe: &Probe,
        version: Version<'_>,
        like: &[Prediction],
    ) -> Result<Vec<Prediction>> {
        let hidden = self.hidden(probe, version, &|_, _| {})?;
        let head = self.weights.layers.len() - 1;
        let (matrix, [vocabulary, width]) = (self.weights.matrix(head, 0)?, self.weights.layers[head].dims);
        // Logits at first, each with the sum of its row's exponentials under the top one.
        let lowest = Prediction { top: (0, f32::NEG_INFINITY), asked: f32::NEG_INFINITY };
        let mut found = vec![(lowest, 0f32); hidden.dims()[0]];
        for first in (0..vocabulary).step_by(HEAD_ROWS) {
            let tokens: Vec<usize> = (first..vocabulary.min(first + HEAD_ROWS)).collect();
            let rows = Part::new(Weight::Dense(tensor(version(head, &matrix, &tokens)?, width)), None);
            let logits = ops::linear(hidden.clone(), vec![rows], None).0;
            let logits = to_floats(self.weights.config.model.softening(1.0).capped(logits));
            found.par_iter_mut().zip(logits.par_chunks(tokens.len())).enumerate().for_each(
                |(row, ((own, total), logits))| {
                    let before = own.top.1;
                    for (token, logit) in (first..).zip(logits) {
                        own.top = if *logit > own.top.1 { (token, *logit) } else { own.top };
                    }
                    let added: f32 = logits.iter().map(|logit| (logit - own.top.1).exp()).sum();
                    *total = *total * (before - own.top.1).exp() + added;
                    let asked = like.get(row).and_then(|like| logits.get(like.top.0.checked_sub(first)?));
                    own.asked = asked.copied().unwrap_or(own.asked);
                },
            );
        }
        let normalised = |(own, total): (Prediction, f32)| Prediction {
            top: (own.top.0, -total.ln()),
            asked: own.asked - own.top.1 - total.ln(),
        };
        Ok(found.into_iter().map(normalised).collect())
    }
}
