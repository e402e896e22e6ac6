//! From a row of logits to a token, on the host.

use rayon::prelude::*;

/// A temperature, and transformers' filters in the order that they apply.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Sampler {
    /// What logits are divided by. At 0 the likeliest token is taken.
    pub temperature: f32,
    /// The most tokens to draw from, or 0 for all.
    pub top_k: usize,
    /// The total probability that the fewest likeliest tokens must reach.
    pub top_p: f32,
    /// The least share of the likeliest token's probability.
    pub min_p: f32,
}

/// One token to draw.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Draw {
    /// Its row of the logits.
    pub row: usize,
    /// How it is drawn.
    pub sampler: Sampler,
    /// Its random number, from 0 up to 1.
    pub uniform: f64,
}

/// A token that was drawn.
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Drawn {
    /// Its id.
    pub token: u32,
    /// Before any filter, at the sampler's temperature, or at 1 if that is 0.
    pub log_prob: f32,
}

/// Each draw from its row of `logits`, or `None` where a logit is not finite.
pub(crate) fn draw_all(logits: &[f32], vocabulary: usize, draws: &[Draw]) -> Vec<Option<Drawn>> {
    let draw = |Draw { row, sampler, uniform }: &Draw| {
        let logits = &logits[row * vocabulary..][..vocabulary];
        let token = sampler.draw(logits, *uniform)?;
        let sharpness = if sampler.temperature > 0.0 { sampler.temperature.recip() } else { 1.0 };
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let total: f64 = logits.iter().map(|logit| f64::from(((logit - largest) * sharpness).exp())).sum();
        Some(Drawn { token, log_prob: (logits[token as usize] - largest) * sharpness - total.ln() as f32 })
    };
    draws.par_iter().map(draw).collect()
}

impl Sampler {
    /// The token that `uniform`, from 0 up to 1, picks. `None` if a logit is not finite.
    pub fn draw(&self, logits: &[f32], uniform: f64) -> Option<u32> {
        if !logits.iter().fold(true, |all, logit| all & logit.is_finite()) {
            return None;
        }
        let largest = logits.iter().copied().fold(f32::MIN, f32::max);
        let temperature = self.temperature;
        if temperature == 0.0 {
            return logits.iter().position(|logit| *logit == largest).map(|token| token as u32);
        }
        let weigh = |(token, logit): (u32, &f32)| (token, ((logit - largest) / temperature).exp());
        let mut candidates: Vec<_> = (0..).zip(logits).map(weigh).collect();
        self.filter(&mut candidates);
        let mut left = uniform * total(&candidates);
        let reached = |(_, weight): &&(u32, f32)| {
            left -= f64::from(*weight);
            left < 0.0
        };
        candidates.iter().find(reached).or(candidates.last()).map(|(token, _)| *token)
    }

    /// Applies top-k, top-p and min-p to tokens and their weights, the largest of which is 1.
    fn filter(&self, candidates: &mut Vec<(u32, f32)>) {
        let likeliest_first = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
        if (1..candidates.len()).contains(&self.top_k) {
            // As in transformers, tokens that tie with the last one stay.
            let mut ranked = candidates.clone();
            let least = ranked.select_nth_unstable_by(self.top_k - 1, likeliest_first).1.1;
            candidates.retain(|(_, weight)| *weight >= least);
        }
        if self.top_p < 1.0 {
            let whole = total(candidates);
            let mut wanted = whole * f64::from(self.top_p);
            // Tokens this light cannot fill the rest even together, so they need no sorting.
            let too_light = ((whole - wanted) / candidates.len() as f64) as f32;
            candidates.retain(|(_, weight)| *weight >= too_light);
            candidates.sort_unstable_by(likeliest_first);
            candidates.retain(|(_, weight)| {
                let is_needed = wanted > 0.0;
                wanted -= f64::from(*weight);
                is_needed
            });
        }
        candidates.retain(|(_, weight)| *weight >= self.min_p && *weight > 0.0);
    }
}

fn total(candidates: &[(u32, f32)]) -> f64 {
    candidates.iter().map(|(_, weight)| f64::from(*weight)).sum()
}
