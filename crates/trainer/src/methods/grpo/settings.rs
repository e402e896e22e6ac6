//! What GRPO's options mean.

use objectives::{Grpo, GrpoLoss, RewardScale};

use crate::config::{built_in_rewards, require, require_count, require_not_negative, spelling};
use crate::{
    Error, Event, Events, LossType, MethodOptions, RatioLevel, Result, Sampling, ScaleRewards, TrainConfig,
};

/// The most tokens in a smoke run's prompts, and in its completions.
const SMOKE_TOKENS: [usize; 2] = [512, 32];

pub(super) fn validate(all: &MethodOptions) -> Result<()> {
    objective(all)?;
    let options = &all.grpo;
    require_count("num-generations", options.num_generations)?;
    require_count("num-iterations", options.num_iterations)?;
    let (timeout, prompt) = (options.reward_timeout, options.max_prompt_length.unwrap_or(2));
    require(timeout > 0.0 && timeout <= 1e7, "reward-timeout", timeout, "a positive number of seconds")?;
    require(prompt >= 2, "max-prompt-length", prompt, "at least 2")?;
    let (weights, rewards) = (
        &options.reward_weights,
        built_in_rewards("reward", &options.reward)?.len() + options.reward_command.len(),
    );
    if !weights.is_empty() && weights.len() != rewards {
        return Err(Error::option(
            "reward-weights",
            format!("there are {} for {rewards} reward(s)", weights.len()),
        ));
    }
    weights
        .iter()
        .try_for_each(|weight| require(weight.is_finite(), "reward-weights", weight, "a number"))?;
    Ok(sampling(all).validate()?)
}

pub(super) fn resolve(config: &mut TrainConfig, events: Events<'_>) -> Result<()> {
    let options = &mut config.objective;
    let (group, temperature) = (options.grpo.num_generations, options.sampling.temperature);
    require(group >= 2, "num-generations", group, "at least 2, so that completions can be compared")?;
    require(
        temperature != Some(0.0),
        "temperature",
        0,
        "positive, or a group's completions are all the same",
    )?;
    options.sampling = sampling(options);
    options.beta.get_or_insert(0.0);
    options.loss_type = vec![options.only_loss()?.unwrap_or(LossType::Dapo)];
    if config.smoke {
        let (prompt, completion) =
            (&mut options.grpo.max_prompt_length, &mut options.sampling.max_completion_length);
        *prompt = prompt.map(|tokens| tokens.min(SMOKE_TOKENS[0]));
        *completion = SMOKE_TOKENS[1].min(*completion);
    }

    let asked = config.per_device_train_batch_size;
    let fits = |size: &usize| (size * config.gradient_accumulation_steps).is_multiple_of(group);
    let size = (asked..).find(fits).expect("a multiple of the group fits");
    if size != asked {
        events(Event::Notice(format!(
            "a step must hold whole groups of {group} completions, so the batch size is {size}, not {asked}"
        )));
        config.per_device_train_batch_size = size;
    }
    Ok(())
}

pub(super) fn objective(options: &MethodOptions) -> Result<(Grpo, GrpoLoss)> {
    let loss = match options.only_loss()? {
        None | Some(LossType::Dapo) => GrpoLoss::Dapo,
        Some(LossType::Grpo) => GrpoLoss::Grpo,
        Some(LossType::DrGrpo) => GrpoLoss::DrGrpo,
        Some(LossType::Bnpo) => GrpoLoss::Bnpo,
        Some(other) => {
            let cause =
                format!("{} is not a loss of GRPO, which has dapo, grpo, dr_grpo and bnpo", spelling(&other));
            return Err(Error::option("loss-type", cause));
        }
    };
    let mut grpo = Grpo::default();
    grpo.beta = options.beta.unwrap_or(0.0);
    grpo.epsilon = [options.grpo.epsilon, options.grpo.epsilon_high.unwrap_or(options.grpo.epsilon)];
    grpo.sequence_ratios = options.grpo.importance_sampling_level == RatioLevel::Sequence;
    require_not_negative("beta", grpo.beta)?;
    require_not_negative("epsilon", grpo.epsilon[0])?;
    require_not_negative("epsilon-high", grpo.epsilon[1])?;
    Ok((grpo, loss))
}

pub(super) fn sampling(options: &MethodOptions) -> Sampling {
    let mut sampling = options.sampling.clone();
    sampling.temperature.get_or_insert(1.0);
    sampling
}

pub(super) fn reward_scale(options: &MethodOptions) -> RewardScale {
    match options.grpo.scale_rewards {
        ScaleRewards::Group => RewardScale::Group,
        ScaleRewards::Batch => RewardScale::Batch,
        ScaleRewards::None => RewardScale::None,
    }
}
