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

/// How much better each completion is than the others of its group, which are its `group_size`
/// neighbours. A group of equal rewards gets exact zeros.
///
/// # Panics
///
/// If `group_size` is 0.
pub fn advantages(rewards: &[f64], group_size: usize, scale: RewardScale) -> Vec<f64> {
    // TRL's guard against dividing by zero.
    const FLOOR: f64 = 1e-4;
    let (_, batch_deviation) = mean_and_deviation(rewards);
    let mut advantages = Vec::new();
    for group in rewards.chunks(group_size) {
        let (mean, deviation) = mean_and_deviation(group);
        let divisor = match scale {
            RewardScale::Group => deviation + FLOOR,
            RewardScale::Batch => batch_deviation + FLOOR,
            RewardScale::None => 1.0,
        };
        advantages.extend(group.iter().map(|reward| (reward - mean) / divisor));
    }
    advantages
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
}
