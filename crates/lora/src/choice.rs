//! What an adapter's settings do to each of a model's layers.

use crate::targets::{is_named, kinds};
use crate::{Error, LayerKind, LinearShape, LoraConfig, Targets};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Training {
    Frozen,
    LowRank,
    Whole,
}

/// Each layer's training, and settings that choose it outright, which is how PEFT's file will have them.
pub(crate) fn choose(
    mut config: LoraConfig,
    layers: &[LinearShape],
) -> Result<(LoraConfig, Vec<Training>), Error> {
    let (by_module_name, by_parameter_name) = targeted(&config, layers)?;
    let (whole, left_out) = (whole(&config, layers)?, left_out(&config, layers)?);
    let is_targeted = |at: usize| by_module_name[at] || by_parameter_name[at];
    let training = |at: usize| match (whole[at], is_targeted(at) && !left_out[at]) {
        (true, _) => Training::Whole,
        (false, true) => Training::LowRank,
        (false, false) => Training::Frozen,
    };
    let mut training: Vec<_> = (0..layers.len()).map(training).collect();
    config.ensure_weight_tying = config.ensure_weight_tying && tie(&mut training, layers);
    if !training.contains(&Training::LowRank) {
        return Err(Error::NoTargetLeft);
    }

    let having =
        |wanted| layers.iter().zip(&training).filter(move |(_, own)| **own == wanted).map(|own| own.0);
    config.modules_to_save.clear();
    for module in having(Training::Whole).filter_map(LinearShape::module) {
        if !config.modules_to_save.iter().any(|known| known == module) {
            config.modules_to_save.push(module.into());
        }
    }
    (config.exclude_modules, config.layers_to_transform) = (None, Vec::new());
    let is_narrowed = (0..layers.len()).any(|at| is_targeted(at) != (training[at] == Training::LowRank));
    // PEFT takes `all-linear` only on its own.
    let is_mixed = config.targets.has_all_linear() && config.targets != Targets::AllLinear;
    if !is_narrowed && !is_mixed && layers.iter().all(|layer| layer.former_names().is_empty()) {
        return Ok((config, training));
    }

    // As in PEFT, a parameter that was chosen by the names of its former modules becomes a target parameter. Fused
    // modules share one `A`, so it gets all their ranks, at the same scale.
    for (layer, _) in layers.iter().zip(&by_module_name).filter(|(_, by_name)| **by_name) {
        let (count, own) = (layer.former_names().len(), layer.name.rsplit('.').next().unwrap_or_default());
        let pattern = format!(r".*\.{own}");
        if count > 1 && !config.rank_patterns.iter().any(|(known, _)| *known == pattern) {
            config.rank_patterns.push((pattern.clone(), config.rank * count));
            config.alpha_patterns.push((pattern, config.alpha * count as f64));
        }
    }
    let names = |are_parameters: bool| {
        let own = having(Training::LowRank).filter(|layer| layer.is_parameter() == are_parameters);
        own.map(|layer| layer.name.clone()).collect()
    };
    (config.targets, config.target_parameters) = (Targets::Names(names(false)), names(true));
    Ok((config, training))
}

/// Whether each layer is among the target modules, and among the target parameters.
fn targeted(config: &LoraConfig, layers: &[LinearShape]) -> Result<(Vec<bool>, Vec<bool>), Error> {
    let is_asked = |layer: &LinearShape, name: &String| layer.is_parameter() && is_named(&layer.name, name);
    let names = &config.target_parameters;
    if let Some(name) = names.iter().find(|name| !layers.iter().any(|layer| is_asked(layer, name))) {
        let available = kinds(layers.iter().filter(|layer| layer.is_parameter()));
        return Err(Error::NoSuchParameter { target: name.clone(), available });
    }
    let modules =
        if names.is_empty() { config.targets.select(layers) } else { config.targets.matches(layers) };
    Ok((modules?, layers.iter().map(|layer| names.iter().any(|name| is_asked(layer, name))).collect()))
}

fn is_in_module(layer: &LinearShape, name: &str) -> bool {
    layer.module().is_some_and(|module| is_named(module, name))
}

fn whole(config: &LoraConfig, layers: &[LinearShape]) -> Result<Vec<bool>, Error> {
    let names = &config.modules_to_save;
    if let Some(name) = names.iter().find(|name| !layers.iter().any(|layer| is_in_module(layer, name))) {
        let modules: Vec<_> = layers
            .iter()
            .filter_map(LinearShape::module)
            .map(|name| LinearShape::new(name, [0; 2]))
            .collect();
        return Err(Error::NoSuchModule { target: name.clone(), available: kinds(&modules) });
    }
    Ok(layers.iter().map(|layer| names.iter().any(|name| is_in_module(layer, name))).collect())
}

/// The decoder layer that a layer is part of: the first number in its name.
fn decoder_layer(layer: &LinearShape) -> Option<usize> {
    layer.name.split('.').find_map(|part| part.parse().ok())
}

/// Whether each layer is excluded, or lies in a decoder layer that is not to be transformed.
fn left_out(config: &LoraConfig, layers: &[LinearShape]) -> Result<Vec<bool>, Error> {
    let (wanted, count) = (
        &config.layers_to_transform,
        layers.iter().filter_map(decoder_layer).max().map_or(0, |last| last + 1),
    );
    if let Some(number) = wanted.iter().find(|number| **number >= count) {
        let allowed = format!("below {count}, the number of this model's layers");
        return Err(Error::Setting { setting: "layer to transform", value: number.to_string(), allowed });
    }
    let excluded = match &config.exclude_modules {
        Some(modules) => modules.select(layers)?,
        None => vec![false; layers.len()],
    };
    let is_elsewhere =
        |layer| !wanted.is_empty() && decoder_layer(layer).is_some_and(|own| !wanted.contains(&own));
    Ok(layers.iter().zip(excluded).map(|(layer, is_excluded)| is_excluded || is_elsewhere(layer)).collect())
}

/// Has the embedding and a tied head trained alike, and returns whether they are trained.
fn tie(training: &mut [Training], layers: &[LinearShape]) -> bool {
    let find = |kind| layers.iter().position(|layer| layer.kind == kind);
    let Some((embedding, head)) = find(LayerKind::Embedding).zip(find(LayerKind::TiedHead)) else {
        return false;
    };
    let own = [training[embedding], training[head]];
    let Some(shared) = [Training::Whole, Training::LowRank].into_iter().find(|kind| own.contains(kind))
    else {
        return false;
    };
    (training[embedding], training[head]) = (shared, shared);
    true
}
