//! Where each of an adapter's tensors lies in its flat buffer.

use std::ops::Range;

use kernels::LowRank;

use crate::targets::{self, is_named};
use crate::{Error, LayerKind, LinearShape, LoraConfig, Targets};

/// One adapted layer's place: `A` and `Bᵀ` of each of its matrices, then any magnitudes.
#[derive(Debug, Clone)]
pub(crate) struct Slot {
    pub layer: LinearShape,
    /// Of its first matrix.
    pub low_rank: LowRank,
    is_decomposed: bool,
}

impl Slot {
    /// `A`, as `[rank, inputs]`.
    pub fn a(&self, copy: usize) -> Range<usize> {
        let ([outputs, inputs], rank) = (self.layer.dims, self.low_rank.rank);
        let start = self.low_rank.offset + copy * rank * (inputs + outputs);
        start..start + rank * inputs
    }

    /// `Bᵀ`, as `[rank, outputs]`.
    pub fn b(&self, copy: usize) -> Range<usize> {
        self.a(copy).end..self.a(copy + 1).start
    }

    /// DoRA's length for each row of the weight. Without DoRA it is empty.
    pub fn magnitudes(&self) -> Range<usize> {
        let start = self.a(self.layer.copies()).start;
        start..start + usize::from(self.is_decomposed) * self.layer.dims[0]
    }
}

/// Rows of the embedding or of the head that are trained in place of the frozen ones.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct TokenRows {
    /// The table's index among the model's layers.
    pub layer: usize,
    /// The rows' tokens.
    pub tokens: Vec<u32>,
    /// Where the rows lie in the adapter's buffer, one after another.
    pub place: Range<usize>,
}

/// The settings, and a slot for each of the model's layers that they choose.
#[derive(Debug)]
pub(crate) struct Layout {
    pub config: LoraConfig,
    pub slots: Vec<Option<Slot>>,
    pub tables: Vec<(LinearShape, TokenRows)>,
    pub length: usize,
}

impl Layout {
    pub fn new(config: LoraConfig, layers: &[LinearShape]) -> Result<Self, Error> {
        config.validate()?;
        let (config, chosen) = resolve(config, layers)?;
        let sizes = config.sizes(&layers.iter().map(|layer| layer.name.as_str()).collect::<Vec<_>>())?;
        let (mut slots, mut length) = (Vec::new(), 0);
        for ((layer, chosen), (rank, scale)) in layers.iter().zip(chosen).zip(sizes) {
            if chosen && layer.is_parameter() && (config.dropout > 0.0 || config.decomposed) {
                let setting = if config.decomposed { "DoRA" } else { "dropout" };
                return Err(Error::BareParameter { name: layer.name.clone(), setting });
            }
            let (low_rank, is_decomposed) = (LowRank::new(length, rank, scale), config.decomposed);
            let slot = chosen.then(|| Slot { layer: layer.clone(), low_rank, is_decomposed });
            length = slot.as_ref().map_or(length, |slot| slot.magnitudes().end);
            slots.push(slot);
        }

        let mut tables = Vec::new();
        for (kind, tokens) in
            [(LayerKind::Embedding, &config.embedding_tokens), (LayerKind::Head, &config.head_tokens)]
        {
            let refuse = |allowed| Error::Setting {
                setting: "trainable tokens",
                value: format!("{tokens:?}"),
                allowed,
            };
            let Some(layer) =
                layers.iter().position(|layer| layer.kind == kind).filter(|_| !tokens.is_empty())
            else {
                if tokens.is_empty() || (kind == LayerKind::Head && *tokens == config.embedding_tokens) {
                    continue;
                }
                return Err(refuse("the same for the embedding and the head, which this model ties".into()));
            };
            let [vocabulary, width] = layers[layer].dims;
            let is_sound = |(index, token): (usize, &u32)| {
                (*token as usize) < vocabulary && !tokens[..index].contains(token)
            };
            if !tokens.iter().enumerate().all(is_sound) {
                return Err(refuse(format!("different tokens, each below {vocabulary}")));
            }
            let place = length..length + tokens.len() * width;
            length = place.end;
            tables.push((layers[layer].clone(), TokenRows { layer, tokens: tokens.clone(), place }));
        }
        Ok(Self { config, slots, tables, length })
    }

    pub fn token_rows(&self, layer: usize) -> Option<&TokenRows> {
        self.tables.iter().map(|(_, rows)| rows).find(|rows| rows.layer == layer)
    }

    pub fn adapted(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().flatten()
    }
}

impl LoraConfig {
    /// The parameters of an adapter for a model with `layers`, and its rank in each of those, or 0.
    pub fn size_over(&self, layers: &[LinearShape]) -> Result<(usize, Vec<usize>), Error> {
        let layout = Layout::new(self.clone(), layers)?;
        let ranks = layout.slots.iter().map(|slot| slot.as_ref().map_or(0, |slot| slot.low_rank.rank));
        Ok((layout.length, ranks.collect()))
    }
}

/// Which layers are chosen, and settings that choose them outright: as in PEFT, a parameter that
/// was chosen by the names of its former modules becomes one of the target parameters.
fn resolve(mut config: LoraConfig, layers: &[LinearShape]) -> Result<(LoraConfig, Vec<bool>), Error> {
    let is_asked = |layer: &LinearShape, name: &String| layer.is_parameter() && is_named(&layer.name, name);
    if let Some(name) =
        config.target_parameters.iter().find(|name| !layers.iter().any(|layer| is_asked(layer, name)))
    {
        let parameters = layers.iter().filter(|layer| layer.is_parameter());
        let available = targets::kinds(parameters);
        return Err(Error::NoSuchParameter { target: name.clone(), available });
    }
    let by_module_name = match config.targets.select(layers) {
        Err(Error::NoSuchTarget { .. }) if !config.target_parameters.is_empty() => vec![false; layers.len()],
        other => other?,
    };
    let is_chosen = |(layer, by_name): (_, &bool)| {
        *by_name || config.target_parameters.iter().any(|name| is_asked(layer, name))
    };
    let chosen: Vec<bool> = layers.iter().zip(&by_module_name).map(is_chosen).collect();
    if layers.iter().all(|layer| layer.former_names().is_empty()) {
        return Ok((config, chosen));
    }

    // Fused modules share one `A`, so it gets all their ranks, at the same scale.
    for (layer, _) in layers.iter().zip(&by_module_name).filter(|(_, by_name)| **by_name) {
        let (count, own) = (layer.former_names().len(), layer.name.rsplit('.').next().unwrap_or_default());
        let pattern = format!(r".*\.{own}");
        if count > 1 && !config.rank_patterns.iter().any(|(known, _)| *known == pattern) {
            config.rank_patterns.push((pattern.clone(), config.rank * count));
            config.alpha_patterns.push((pattern, config.alpha * count as f64));
        }
    }
    let names = |are_parameters: bool| {
        let own = layers
            .iter()
            .zip(&chosen)
            .filter(|(layer, chosen)| **chosen && layer.is_parameter() == are_parameters);
        own.map(|(layer, _)| layer.name.clone()).collect()
    };
    (config.targets, config.target_parameters) = (Targets::Names(names(false)), names(true));
    Ok((config, chosen))
}
