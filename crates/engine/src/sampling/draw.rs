//! From logits to a token.

use rand::RngExt;
use rand::rngs::ChaCha8Rng;

use super::options::Sampling;

/// `None` if a logit is not finite.
pub(super) fn token(logits: &[f32], sampling: &Sampling, rng: &mut ChaCha8Rng) -> Option<u32> {
    if !logits.iter().fold(true, |all, logit| all & logit.is_finite()) {
        return None;
    }
    let largest = logits.iter().copied().fold(f32::MIN, f32::max);
    let temperature = sampling.temperature.unwrap_or(0.0);
    if temperature == 0.0 {
        return logits.iter().position(|logit| *logit == largest).map(|token| token as u32);
    }
    let weigh = |(token, logit): (u32, &f32)| (token, ((logit - largest) / temperature).exp());
    let mut candidates: Vec<_> = (0..).zip(logits).map(weigh).collect();
    filter(&mut candidates, sampling);
    let mut left = rng.random::<f64>() * total(&candidates);
    let reached = |(_, weight): &&(u32, f32)| {
        left -= f64::from(*weight);
        left < 0.0
    };
    candidates.iter().find(reached).or(candidates.last()).map(|(token, _)| *token)
}

fn total(candidates: &[(u32, f32)]) -> f64 {
    candidates.iter().map(|(_, weight)| f64::from(*weight)).sum()
}

/// Applies top-k, top-p and min-p to tokens and their weights, the largest of which is 1.
fn filter(candidates: &mut Vec<(u32, f32)>, sampling: &Sampling) {
    let likeliest_first = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    if (1..candidates.len()).contains(&sampling.top_k) {
        // As in transformers, tokens that tie with the last one stay.
        let mut ranked = candidates.clone();
        let least = ranked.select_nth_unstable_by(sampling.top_k - 1, likeliest_first).1.1;
        candidates.retain(|(_, weight)| *weight >= least);
    }
    if sampling.top_p < 1.0 {
        let whole = total(candidates);
        let mut wanted = whole * f64::from(sampling.top_p);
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
    candidates.retain(|(_, weight)| *weight >= sampling.min_p && *weight > 0.0);
}

#[cfg(test)]
mod tests {
    use rand::SeedableRng;

    use super::*;

    fn assert_shares(sampling: Sampling, weights: [f64; 4]) {
        let (logits, mut rng) = ([0.1f32, 0.4, 0.2, 0.3].map(f32::ln), ChaCha8Rng::seed_from_u64(0));
        let mut counts = [0.0; 4];
        (0..20_000).for_each(|_| counts[token(&logits, &sampling, &mut rng).unwrap() as usize] += 1.0);
        for (count, weight) in counts.into_iter().zip(weights) {
            let share = weight / weights.iter().sum::<f64>();
            let deviation = (20_000.0 * share * (1.0 - share)).sqrt();
            assert!((count - 20_000.0 * share).abs() <= 4.0 * deviation, "{sampling:?}: {counts:?}");
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        let at = |temperature| Sampling { temperature: Some(temperature), ..Sampling::default() };
        assert_shares(at(0.0), [0.0, 1.0, 0.0, 0.0]);
        assert_shares(at(1.0), [1.0, 4.0, 2.0, 3.0]);
        assert_shares(at(0.5), [1.0, 16.0, 4.0, 9.0]);
        assert_shares(Sampling { top_k: 2, ..at(1.0) }, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(Sampling { top_p: 0.75, ..at(1.0) }, [0.0, 4.0, 2.0, 3.0]);
        assert_shares(Sampling { top_p: 0.75, top_k: 3, ..at(1.0) }, [0.0, 4.0, 0.0, 3.0]);
        assert_shares(Sampling { top_p: 1e-9, ..at(1.0) }, [0.0, 1.0, 0.0, 0.0]);
        assert_shares(Sampling { min_p: 0.6, ..at(1.0) }, [0.0, 4.0, 0.0, 3.0]);
    }

    #[test]
    fn a_nan_gives_no_token() {
        assert_eq!(token(&[0.0, f32::NAN], &Sampling::default(), &mut ChaCha8Rng::seed_from_u64(0)), None);
    }
}
