//! Which experts each token goes to. The host works it out, since it must know each expert's count.

use std::ops::Range;

use kernels::{Blend, Spans};

use crate::description::RouterConfig;

/// One layer's choices. Its rows are the tokens sorted by expert, each once for every choice.
pub(crate) struct Routing {
    config: RouterConfig,
    /// Where its tokens start in the batch.
    first_token: usize,
    /// `[tokens, experts]`.
    probabilities: Vec<f32>,
    /// These three are `[tokens, active]`, with the likeliest expert first.
    chosen: Vec<usize>,
    weights: Vec<f32>,
    rows: Vec<u32>,
    /// Each row's token.
    pub tokens: Vec<u32>,
    /// Each expert's rows.
    pub groups: Vec<Range<usize>>,
}

impl Routing {
    pub fn new(mut logits: Vec<f32>, config: RouterConfig, first_token: usize) -> Self {
        let (mut chosen, mut weights, mut order) = (Vec::new(), Vec::new(), Vec::new());
        for row in logits.chunks_mut(config.experts) {
            let largest = row.iter().copied().fold(f32::NEG_INFINITY, f32::max);
            row.iter_mut().for_each(|value| *value = (*value - largest).exp());
            let total: f32 = row.iter().sum();
            row.iter_mut().for_each(|value| *value /= total);

            let likelier = |a: &usize, b: &usize| row[*b].total_cmp(&row[*a]).then(a.cmp(b));
            order.clear();
            order.extend(0..config.experts);
            order.select_nth_unstable_by(config.active - 1, likelier);
            let best = &mut order[..config.active];
            best.sort_unstable_by(likelier);
            let share: f32 =
                if config.renormalised { best.iter().map(|expert| row[*expert]).sum() } else { 1.0 };
            weights.extend(best.iter().map(|expert| row[*expert] / share));
            chosen.extend_from_slice(best);
        }

        let (mut counts, mut end) = (vec![0; config.experts], 0);
        chosen.iter().for_each(|expert| counts[*expert] += 1);
        let mut groups = Vec::new();
        for count in counts {
            groups.push(end..end);
            end += count;
        }
        let (mut rows, mut tokens) = (Vec::new(), vec![0; chosen.len()]);
        for (entry, expert) in chosen.iter().enumerate() {
            rows.push(groups[*expert].end as u32);
            tokens[groups[*expert].end] = (entry / config.active) as u32;
            groups[*expert].end += 1;
        }
        Self { config, first_token, probabilities: logits, chosen, weights, rows, tokens, groups }
    }

    /// Brings the experts' outputs back to their tokens.
    pub fn weighted(&self) -> Blend {
        Blend::new(&self.rows, &self.weights, self.config.active)
    }

    /// Brings the gradients of the experts' inputs back to their tokens.
    pub fn unweighted(&self) -> Blend {
        Blend::new(&self.rows, &vec![1.0; self.rows.len()], self.config.active)
    }

    /// Each token's probabilities and its choices.
    fn by_token(&self) -> impl Iterator<Item = (&[f32], &[usize])> {
        self.probabilities.chunks(self.config.experts).zip(self.chosen.chunks(self.config.active))
    }

    /// The gradient of the logits, from that of the weights and from the auxiliary loss.
    pub fn backward(&self, d_weights: &[f32], balance: Option<&Balance>) -> Vec<f32> {
        let (RouterConfig { experts, active, renormalised, .. }, mut d_logits) = (self.config, Vec::new());
        let dot = |a: &[f32], b: &[f32]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f32>();
        let by_token = self.by_token().zip(self.weights.chunks(active).zip(d_weights.chunks(active)));
        for (token, ((probabilities, chosen), (weights, d_weights))) in (self.first_token..).zip(by_token) {
            let mut d_probabilities =
                balance.map_or_else(|| vec![0.0; experts], |balance| balance.gradient(token));
            let (share, mean) = match renormalised {
                true => (chosen.iter().map(|expert| probabilities[*expert]).sum(), dot(weights, d_weights)),
                false => (1.0, 0.0),
            };
            chosen
                .iter()
                .zip(d_weights)
                .for_each(|(expert, d_weight)| d_probabilities[*expert] += (d_weight - mean) / share);
            let mean = dot(probabilities, &d_probabilities);
            d_logits
                .extend(probabilities.iter().zip(&d_probabilities).map(|(own, d_own)| own * (d_own - mean)));
        }
        d_logits
    }
}

/// The Switch Transformer's load-balancing loss, over all of a batch's layers at once, as transformers
/// has it: the number of experts, times the sum over them of mean load times mean probability.
pub(crate) struct Balance {
    /// The sequences that each token is part of, so that sharing a prefix changes nothing.
    repeats: Vec<f64>,
    loads: Vec<f64>,
    probabilities: Vec<f64>,
    total: f64,
    /// What the loss is multiplied by in the gradient.
    pub weight: f64,
}

impl Balance {
    pub fn new(spans: &Spans, experts: usize) -> Self {
        let mut repeats = vec![0.0; spans.tokens()];
        spans.as_slice().iter().flat_map(|span| span.prefix.clone()).for_each(|row| repeats[row] += 1.0);
        repeats.iter_mut().for_each(|count| *count = f64::max(*count, 1.0));
        Self {
            repeats,
            loads: vec![0.0; experts],
            probabilities: vec![0.0; experts],
            total: 0.0,
            weight: 0.0,
        }
    }

    pub fn add(&mut self, routing: &Routing) {
        for ((probabilities, chosen), repeats) in routing.by_token().zip(&self.repeats[routing.first_token..])
        {
            chosen.iter().for_each(|expert| self.loads[*expert] += repeats);
            self.probabilities
                .iter_mut()
                .zip(probabilities)
                .for_each(|(sum, own)| *sum += repeats * f64::from(*own));
            self.total += repeats;
        }
    }

    fn scale(&self) -> f64 {
        self.loads.len() as f64 / (self.total * self.total)
    }

    pub fn loss(&self) -> f64 {
        self.scale() * self.loads.iter().zip(&self.probabilities).map(|(load, sum)| load * sum).sum::<f64>()
    }

    /// The gradient of a token's probabilities, in any layer.
    fn gradient(&self, token: usize) -> Vec<f32> {
        let scale = self.weight * self.scale() * self.repeats[token];
        self.loads.iter().map(|load| (load * scale) as f32).collect()
    }
}
