//! What GRPO's options mean.

use objectives::{Grpo, GrpoLoss, RewardScale, Rloo, leave_one_out_advantages};

use crate::config::{
    changed_options, has_judge, named_rewards, require, require_count, require_not_negative, spelling,
};
use crate::methods::rewards::require_weights;
use crate::{
    Error, Event, Events, GrpoOptions, LossType, MethodOptions, RatioLevel, Result, Sampling, ScaleRewards,
    TrainConfig,
};

/// The most tokens in a smoke run's prompts, and in its completions.
const SMOKE_TOKENS: [usize; 2] = [512, 32];

/// The loss that `--loss-type` names.
#[derive(Clone, Copy)]
pub(super) enum PolicyLoss {
    Grpo(Grpo, GrpoLoss),
    /// With the weight of the divergence that is taken off each reward.
    Rloo(Rloo, f64),
}

impl PolicyLoss {
    pub fn has_kl_term(self) -> bool {
        matches!(self, Self::Grpo(grpo, _) if grpo.beta != 0.0)
    }

    /// The weight of a completion's divergence from the reference in its reward.
    pub fn kl_penalty(self) -> f64 {
        if let Self::Rloo(_, beta) = self { beta } else { 0.0 }
    }

    /// As [`GrpoLoss::weights`].
    pub fn weights(self, lengths: &[usize], batch_size: usize, longest: usize) -> Vec<f64> {
        match self {
            Self::Grpo(_, loss) => loss.weights(lengths, batch_size, longest),
            Self::Rloo(..) => vec![1.0 / lengths.len() as f64; lengths.len()],
        }
    }

    /// Those of all the step's `rewards`.
    pub fn advantages(self, rewards: &[f64], options: &GrpoOptions) -> Vec<f64> {
        let scale = match options.scale_rewards {
            ScaleRewards::Group => RewardScale::Group,
            ScaleRewards::Batch => RewardScale::Batch,
            ScaleRewards::None => RewardScale::None,
        };
        match self {
            Self::Grpo(..) => objectives::advantages(rewards, options.num_generations, scale),
            Self::Rloo(..) => {
                leave_one_out_advantages(rewards, options.num_generations, options.normalize_advantages)
            }
        }
    }
}

pub(super) fn validate(all: &MethodOptions) -> Result<()> {
    objective(all)?;
    let options = &all.grpo;
    require_count("num-generations", options.num_generations)?;
    require_count("num-iterations", options.num_iterations)?;
    options.validate_limits()?;
    let (prompt, weights) = (options.max_prompt_length.unwrap_or(2), &options.reward_weights);
    require(prompt >= 2, "max-prompt-length", prompt, "at least 2")?;
    let rewards = named_rewards("reward", &options.reward)?.len() + options.reward_command.len();
    // A file's functions are counted once it is loaded.
    if options.reward_funcs.is_empty() {
        require_weights(weights, rewards)?;
    }
    weights
        .iter()
        .try_for_each(|weight| require(weight.is_finite(), "reward-weights", weight, "a number"))?;
    Ok(sampling(all).validate()?)
}

/// Refuses the options that tune a part which the run does not have.
pub(super) fn refuse_idle(config: &TrainConfig, has_tools: bool) -> Result<()> {
    let options = &config.objective.grpo;
    let judges = has_judge(&options.reward) || has_judge(&config.evaluation.score);
    let (changed, is_rloo) =
        (changed_options(options), matches!(objective(&config.objective)?, PolicyLoss::Rloo(..)));
    for (names, is_used, need) in [
        (&GrpoOptions::OF_JUDGE[..], judges, "`judge` as a --reward or a --score"),
        (&["max-tool-calling-iterations", "max-tool-output"], has_tools, "--tools or --environment"),
        (&["tool-timeout"], options.has_tools(), "--tools or --environment"),
        (&["normalize-advantages"], is_rloo, "--loss-type rloo"),
        (&["scale-rewards", "importance-sampling-level"], !is_rloo, "another --loss-type than rloo"),
    ] {
        if let Some(idle) = names.iter().find(|name| !is_used && changed.iter().any(|other| other == **name))
        {
            return Err(Error::option(idle, format!("it needs {need}")));
        }
    }
    if has_tools && !config.evaluation.score.is_empty() {
        return Err(Error::option(
            "score",
            "it answers without tools; an evaluation's `reward` is measured with them",
        ));
    }
    Ok(())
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
    let fits = |size: &usize| (size * config.batches_per_step()).is_multiple_of(group);
    let size = (asked..).find(fits).expect("a multiple of the group fits");
    if size != asked {
        events(Event::Notice(format!(
            "a step must hold whole groups of {group} completions, so the batch size is {size}, not {asked}"
        )));
        config.per_device_train_batch_size = size;
    }
    Ok(())
}

pub(super) fn objective(options: &MethodOptions) -> Result<PolicyLoss> {
    let loss = match options.only_loss()? {
        None | Some(LossType::Dapo) => Some(GrpoLoss::Dapo),
        Some(LossType::Grpo) => Some(GrpoLoss::Grpo),
        Some(LossType::DrGrpo) => Some(GrpoLoss::DrGrpo),
        Some(LossType::Bnpo) => Some(GrpoLoss::Bnpo),
        Some(LossType::Rloo) => None,
        Some(other) => {
            let cause = format!(
                "{} is not a loss of GRPO, which has dapo, grpo, dr_grpo, bnpo and rloo",
                spelling(&other)
            );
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
    let mut rloo = Rloo::default();
    rloo.epsilon = grpo.epsilon;
    Ok(loss.map_or(PolicyLoss::Rloo(rloo, grpo.beta), |loss| PolicyLoss::Grpo(grpo, loss)))
}

pub(super) fn sampling(options: &MethodOptions) -> Sampling {
    let mut sampling = options.sampling.clone();
    sampling.temperature.get_or_insert(1.0);
    sampling
}
