//! The adapter that a run starts from.

use chat_data::SpecialTokens;
use lora::{KeyStyle, LoraConfig, Targets};

use crate::inputs::TrainedTables;
use crate::job::Job;
use crate::{Error, Event, Events, LoraInit, Result, TrainConfig, Trainer};

pub(super) fn prepare(trainer: &mut Trainer, job: &Job, events: Events<'_>) -> Result<()> {
    let config = &job.config;
    if let Some(folder) = &config.model.adapter {
        trainer.load_adapter(folder, config.seed)?;
    }
    let own = config.model.adapter.as_ref().and(trainer.engine.adapter()).map(|adapter| adapter.config);
    let mut asked = job.asked_adapter(&trainer.source, own.clone())?;
    if config.lora.adapter_keys.is_none() && trainer.source.is_multimodal {
        asked.key_style = KeyStyle::Both;
    }
    if asked.key_style != KeyStyle::Text && !trainer.source.config.has_multimodal_class() {
        return Err(Error::option("adapter-keys", "this architecture has no multimodal class; use text"));
    }
    let tables = TrainedTables::of(own.as_ref().unwrap_or(&asked), trainer.engine.linear_layers())?;
    let needed = job.turn_end(&trainer.source, &untrained_tokens(trainer), &tables, own.is_some());
    let turn_end = own.as_ref().and(trainer.source.turn_end.clone()).or(needed);
    trainer.source.turn_end.clone_from(&turn_end);
    match own {
        Some(own) => go_on(trainer, config, &own, &asked, events)?,
        None => {
            let tokens = unlearnable_tokens(trainer, job, &tables);
            announce_rows(trainer, &tokens, events)?;
            tables.add_rows(&mut asked, &tokens);
            start(trainer, config, asked, events)?;
        }
    }
    trainer.source.turn_end = turn_end;
    // The reference is the policy as it starts, which is the bare model only for a plain new adapter.
    if job.workload.uses_reference && (config.model.adapter.is_some() || !config.lora.starts_as_base()) {
        trainer.fix_reference();
    }
    Ok(())
}

fn start(trainer: &mut Trainer, config: &TrainConfig, lora: LoraConfig, events: Events<'_>) -> Result<()> {
    match config.lora.init_lora_weights {
        Some(LoraInit::Loftq) => trainer.new_loftq_adapter(lora.clone(), config.seed)?,
        Some(LoraInit::Zero) | None => trainer.new_adapter(lora.clone(), config.seed)?,
    }
    let unmatched = lora.targets.unmatched(trainer.engine.linear_layers());
    if !unmatched.is_empty() {
        events(Event::Warning(format!(
            "--lora-target-modules: no adaptable layer is named {}",
            unmatched.join(" or ")
        )));
    }
    let made = trainer.engine.adapter().expect("it has just been made").config;
    if lora.ensure_weight_tying && !made.ensure_weight_tying {
        let cause = "this needs a model with a tied head, and embed_tokens or lm_head among the target modules or \
                     the modules to save";
        return Err(Error::option("ensure-weight-tying", cause));
    }
    if !lora.new_tokens.is_empty() {
        let ids: Vec<u32> = lora.new_tokens.iter().map(|token| token.id).collect();
        let growth = made.vocabulary.map(|rows| format!("; the embedding and the head grow to {rows} rows"));
        events(Event::Notice(format!(
            "added tokens: {}{}",
            quoted(trainer, &ids)?,
            growth.unwrap_or_default()
        )));
    }
    Ok(())
}

fn go_on(
    trainer: &mut Trainer,
    config: &TrainConfig,
    own: &LoraConfig,
    asked: &LoraConfig,
    events: Events<'_>,
) -> Result<()> {
    let layers = trainer.engine.linear_layers();
    let chosen = |targets: &Targets| targets.select(layers);
    // Whether one of the options that choose layers would choose others.
    let changes_layers = |apply: &dyn Fn(&mut LoraConfig)| {
        let mut other = own.clone();
        apply(&mut other);
        let [own, other] =
            [own, &other].map(|lora| lora.extent(layers).ok().map(|it| (it.ranks, it.is_whole)));
        own != other
    };
    let differences = [
        ("lora-r", asked.rank != own.rank),
        ("lora-alpha", asked.alpha != own.alpha),
        ("use-rslora", asked.rank_stabilized != own.rank_stabilized),
        ("use-dora", asked.decomposed != own.decomposed),
        ("lora-rank-pattern", asked.rank_patterns != own.rank_patterns),
        ("lora-alpha-pattern", asked.alpha_patterns != own.alpha_patterns),
        ("lora-target-parameters", asked.target_parameters != own.target_parameters),
        ("trainable-tokens", asked.embedding_tokens != own.embedding_tokens),
        (
            "lora-modules-to-save",
            changes_layers(&|lora| lora.modules_to_save.clone_from(&asked.modules_to_save)),
        ),
        (
            "lora-exclude-modules",
            changes_layers(&|lora| lora.exclude_modules.clone_from(&asked.exclude_modules)),
        ),
        (
            "lora-layers-to-transform",
            changes_layers(&|lora| lora.layers_to_transform.clone_from(&asked.layers_to_transform)),
        ),
        ("ensure-weight-tying", asked.ensure_weight_tying != own.ensure_weight_tying),
        ("init-lora-weights", config.lora.init_lora_weights.is_some()),
        (
            "lora-target-modules",
            asked.targets != own.targets && Some(chosen(&asked.targets)?) != chosen(&own.targets).ok(),
        ),
    ];
    for (option, _) in differences.into_iter().filter(|(_, differs)| *differs) {
        events(Event::Warning(format!(
            "--{option} has no effect: training goes on from --adapter, which has its own"
        )));
    }
    Ok(trainer.engine.adjust_adapter(asked.dropout, asked.key_style)?)
}

fn quoted(trainer: &Trainer, tokens: &[u32]) -> Result<String> {
    let quote =
        |token: &u32| Ok(format!("'{}'", trainer.tokenizer().decode(&[*token], SpecialTokens::Keep)?));
    Ok(tokens.iter().map(quote).collect::<Result<Vec<_>>>()?.join(" "))
}

fn untrained_tokens(trainer: &Trainer) -> Vec<u32> {
    trainer.engine.untrained_tokens(&trainer.tokenizer().added_tokens())
}

fn unlearnable_tokens(trainer: &Trainer, job: &Job, tables: &TrainedTables) -> Vec<u32> {
    let (untrained, turn_end) = (untrained_tokens(trainer), trainer.source.turn_end.as_ref());
    job.unlearnable_tokens(trainer.tokenizer(), &untrained, tables, turn_end)
}

fn announce_rows(trainer: &Trainer, tokens: &[u32], events: Events<'_>) -> Result<()> {
    if !tokens.is_empty() {
        events(Event::Notice(format!(
            "the answers hold {}, which the model was never trained on, so the rows of those tokens are \
             trained too; vLLM loads such an adapter only after `temper export` has merged it",
            quoted(trainer, tokens)?
        )));
    }
    Ok(())
}

/// Before a run's first step: says how its answers will end, and refuses those that it could not learn.
pub(super) fn check_start(trainer: &Trainer, job: &Job, events: Events<'_>) -> Result<()> {
    if let Some(end) = &trainer.source.turn_end {
        events(Event::Notice(format!(
            "this model does not end a turn with {}, so it learns to end its answers with its own {}",
            quoted(trainer, &end.markers)?,
            quoted(trainer, &[end.eos])?
        )));
    }
    let adapter = trainer.engine.adapter().expect("the run has an adapter");
    let tables = TrainedTables::of(&adapter.config, trainer.engine.linear_layers())?;
    let tokens = &unlearnable_tokens(trainer, job, &tables);
    if tokens.is_empty() {
        return Ok(());
    }
    let cause = format!(
        "the answers hold {}, which the model was never trained on, and this adapter has no rows for them; \
         merge it with `temper export`, and train that model",
        quoted(trainer, tokens)?
    );
    Err(Error::option("adapter", cause))
}
