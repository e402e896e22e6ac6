//! From logits to a token.

use rand::RngExt;
use rand::rngs::ChaCha8Rng;

use super::options::Sampling;

/// `None` if a logit is not finite.
pub(super) fn token(logits: &[f32], sampling: &Sampling, rng: &mut ChaCha8Rng) -> Option<u32> {
    let Sampling { temperature, top_k, top_p, min_p, .. } = *sampling;
    kernels::Sampler { temperature: temperature.unwrap_or(0.0), top_k, top_p, min_p }
        .draw(logits, rng.random())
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
