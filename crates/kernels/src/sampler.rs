//! From a row of logits to a token, on the host.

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
