//! From rewards to advantages.

/// What a reward's distance from its group's mean is divided by.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum RewardScale {
    /// Its group's standard deviation.
    #[default]
    Group,
    /// That of all the step's rewards.
    Batch,
    /// Nothing.
    None,
}

/// The mean, and the sample standard deviation. Equal values give exactly that value, and 0.
pub fn mean_and_deviation(values: &[f64]) -> (f64, f64) {
    let first = values.first().copied().unwrap_or(0.0);
    let mean = first + values.iter().map(|value| value - first).sum::<f64>() / values.len().max(1) as f64;
    let squares: f64 = values.iter().map(|value| (value - mean).powi(2)).sum();
    (mean, (squares / (values.len().max(2) - 1) as f64).sqrt())
}

/// TRL's guard against dividing by zero.
const FLOOR: f64 = 1e-4;

/// The rewards that are not NaN, which stands for a completion that no reward applies to.
fn given(rewards: &[f64]) -> Vec<f64> {
    rewards.iter().copied().filter(|reward| !reward.is_nan()).collect()
}

fn or_zero(advantage: f64) -> f64 {
    if advantage.is_nan() { 0.0 } else { advantage }
}

/// How much better each completion is than the others of its group, which are its `group_size`
/// neighbours. A group of equal rewards gets exact zeros. So does a reward of NaN, which is in no mean.
///
/// # Panics
///
/// If `group_size` is 0.
pub fn advantages(rewards: &[f64], group_size: usize, scale: RewardScale) -> Vec<f64> {
    let (_, batch_deviation) = mean_and_deviation(&given(rewards));
    let mut advantages = Vec::new();
    for group in rewards.chunks(group_size) {
        let (mean, deviation) = mean_and_deviation(&given(group));
        let divisor = match scale {
            RewardScale::Group => deviation + FLOOR,
            RewardScale::Batch => batch_deviation + FLOOR,
            RewardScale::None => 1.0,
        };
        advantages.extend(group.iter().map(|reward| or_zero((reward - mean) / divisor)));
    }
    advantages
}

/// RLOO's advantages: each reward less the mean of the others in its group. With `normalize` they are then
/// scaled to a standard deviation of 1 over all groups. NaN is as in [`advantages`].
///
/// # Panics
///
/// If `group_size` is 0.
pub fn leave_one_out_advantages(rewards: &[f64], group_size: usize, normalize: bool) -> Vec<f64> {
    let mut advantages = Vec::new();
    for group in rewards.chunks(group_size) {
        let scored = given(group);
        let (count, (mean, _)) = (scored.len() as f64, mean_and_deviation(&scored));
        // A reward with no other beside it gives 0 / 0.
        advantages.extend(group.iter().map(|reward| (reward - mean) * count / (count - 1.0)));
    }
    // Their mean is 0 already.
    let divisor = if normalize { mean_and_deviation(&given(&advantages)).1 + FLOOR } else { 1.0 };
    advantages.into_iter().map(|advantage| or_zero(advantage / divisor)).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_rewards_give_exact_zeros() {
        for scale in [RewardScale::Group, RewardScale::Batch, RewardScale::None] {
            assert_eq!(advantages(&[0.1, 0.1, 0.1, 0.7, 0.7, 0.7], 3, scale), [0.0; 6]);
        }
    }

    #[test]
    fn a_completion_without_a_reward_is_in_no_baseline() {
        let rewards = [1.0, f64::NAN, 3.0, f64::NAN, 5.0, f64::NAN];
        assert_eq!(advantages(&rewards, 3, RewardScale::None), [-1.0, 0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_eq!(leave_one_out_advantages(&rewards, 3, false), [-2.0, 0.0, 2.0, 0.0, 0.0, 0.0]);
    }
}
