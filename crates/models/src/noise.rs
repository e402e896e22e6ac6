//! NEFTune (Jain et al., 2023): noise on the embeddings, in training only.

use kernels::Spans;

/// SplitMix64's output for `state`.
fn mix(state: u64) -> u64 {
    let bits = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// `[tokens, width]` values, uniform within `alpha / √(length × width)` of 0, where the length is each
/// sequence's own. They depend only on the seed, the step and each token's place in that step.
pub(crate) fn embedding_noise(spans: &Spans, width: usize, pass: &crate::TrainingPass) -> Vec<f32> {
    let (mut noise, key) = (vec![0.0; spans.tokens() * width], mix(mix(pass.seed) ^ pass.step));
    for span in spans.as_slice() {
        let bound = pass.noise_alpha / (((span.prefix.len() + span.keys.len()) * width) as f32).sqrt();
        for row in span.queries.clone() {
            let token = mix(key ^ (pass.first_token + row) as u64);
            // One draw makes four values, each finer than bf16.
            for (index, values) in (0..).zip(noise[row * width..][..width].chunks_mut(4)) {
                let bits = mix(token.wrapping_add(index));
                for (part, value) in values.iter_mut().enumerate() {
                    *value = (f32::from((bits >> (16 * part)) as i16) + 0.5) * (bound / 32_768.0);
                }
            }
        }
    }
    noise
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::TrainingPass;

    #[test]
    fn it_is_uniform_within_each_sequences_bound_and_new_at_each_step() {
        let pass = |step| TrainingPass { noise_alpha: 5.0, ..TrainingPass::new(7, step) };
        let spans = Spans::from_lengths([100, 400]);
        let noise = embedding_noise(&spans, 256, &pass(0));
        let (short, long) = noise.split_at(100 * 256);
        for (values, bound) in [(short, 5.0 / 160.0), (long, 5.0 / 320.0)] {
            let moment = |power| {
                values.iter().map(|value| (f64::from(*value) / bound).powi(power)).sum::<f64>()
                    / values.len() as f64
            };
            assert!(values.iter().all(|value| f64::from(value.abs()) <= bound));
            assert!(moment(1).abs() < 0.015 && (moment(2) - 1.0 / 3.0).abs() < 0.01);
        }
        assert_ne!(embedding_noise(&spans, 256, &pass(1)), noise);
    }
}
