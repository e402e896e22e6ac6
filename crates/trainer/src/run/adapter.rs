//! The adapter that a run starts from.

use chat_data::{ChatTokenizer, Message, SpecialTokens};
use lora::{KeyStyle, LoraConfig, Targets};

use crate::event::Events;
use crate::{Error, Event, LoraInit, Method, Result, TrainConfig, Trainer};

pub(super) fn prepare(trainer: &mut Trainer, config: &TrainConfig, events: Events<'_>) -> Result<()> {
    let tokens = token_ids(trainer.tokenizer(), &config.lora.trainable_tokens)?;
    if let Some(folder) = &config.model.adapter {
        trainer.load_adapter(folder, config.seed)?;
    }
    let own = config.model.adapter.as_ref().and(trainer.engine.adapter()).map(|adapter| adapter.config);
    let mut asked = own.clone().map_or_else(|| config.lora.config(), |own| config.lora.over(own))?;
    if !tokens.is_empty() {
        (asked.embedding_tokens, asked.head_tokens) = (tokens.clone(), tokens);
    }
    if config.lora.adapter_keys.is_none() && trainer.source.is_multimodal {
        asked.key_style = KeyStyle::Both;
    }
    if asked.key_style != KeyStyle::Text && !trainer.source.config.has_multimodal_class() {
        return Err(Error::option("adapter-keys", "this architecture has no multimodal class; use text"));
    }
    match own {
        Some(own) => go_on(trainer, config, &own, &asked, events)?,
        None => start(trainer, config, asked, events)?,
    }
    // The reference is the policy as it starts, which is the bare model only for a plain new adapter.
    if config.method != Method::Sft
        && (config.model.adapter.is_some() || config.lora.init_lora_weights == Some(LoraInit::Loftq))
    {
        trainer.fix_reference();
    }
    warn_of_untrained_tokens(trainer, events)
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
    Ok(())
}

fn go_on(
    trainer: &mut Trainer,
    config: &TrainConfig,
    own: &LoraConfig,
    asked: &LoraConfig,
    events: Events<'_>,
) -> Result<()> {
    let chosen = |targets: &Targets| targets.select(trainer.engine.linear_layers());
    let differences = [
        ("lora-r", asked.rank != own.rank),
        ("lora-alpha", asked.alpha != own.alpha),
        ("use-rslora", asked.rank_stabilized != own.rank_stabilized),
        ("use-dora", asked.decomposed != own.decomposed),
        ("lora-rank-pattern", asked.rank_patterns != own.rank_patterns),
        ("lora-alpha-pattern", asked.alpha_patterns != own.alpha_patterns),
        ("lora-target-parameters", asked.target_parameters != own.target_parameters),
        ("trainable-tokens", asked.embedding_tokens != own.embedding_tokens),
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
    trainer.engine.adjust_adapter(asked.dropout, asked.key_style)
}

/// Each word is a token's number, or its text.
fn token_ids(tokenizer: &ChatTokenizer, words: &[String]) -> Result<Vec<u32>> {
    let (mut ids, opening) = (Vec::new(), tokenizer.encode("")?);
    for word in words {
        let encoded = tokenizer.encode(word)?;
        // The BOS that `encode` may add is not part of the word, unless it is all of it.
        let own = encoded.strip_prefix(&opening[..]).filter(|own| !own.is_empty()).unwrap_or(&encoded);
        let id = match (word.parse(), own) {
            (Ok(id), _) | (_, &[id]) if !word.is_empty() => id,
            _ => {
                return Err(Error::option(
                    "trainable-tokens",
                    format!("{word:?} is {} tokens, not one", own.len()),
                ));
            }
        };
        if !ids.contains(&id) {
            ids.push(id);
        }
    }
    Ok(ids)
}

/// A base model may never have seen the markers of its own chat template.
fn warn_of_untrained_tokens(trainer: &Trainer, events: Events<'_>) -> Result<()> {
    let (tokenizer, trained) = (trainer.tokenizer(), trainer.engine.adapter().map(|adapter| adapter.config));
    let opening = tokenizer.prompt(&[Message::user("Hi")]).unwrap_or_default();
    let mut tokens = trainer.engine.untrained_tokens(&tokenizer.added_tokens());
    tokens.retain(|token| opening.contains(token) || tokenizer.stop_tokens().contains(token));
    tokens.retain(|token| !trained.iter().any(|adapter| adapter.embedding_tokens.contains(token)));
    if !tokens.is_empty() {
        let quoted = |token: &u32| Ok(format!("'{}'", tokenizer.decode(&[*token], SpecialTokens::Keep)?));
        let words = tokens.iter().map(quoted).collect::<Result<Vec<_>>>()?.join(" ");
        events(Event::Warning(format!(
            "the model was never trained on {words}, so LoRA alone may not teach it to end its turn; \
             add --trainable-tokens {words}, or start from an instruct model"
        )));
    }
    Ok(())
}
