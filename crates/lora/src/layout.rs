//! Where each of an adapter's tensors lies in its flat buffer.

use std::collections::BTreeSet;
use std::ops::Range;

use kernels::LowRank;

use crate::choice::{Training, choose};
use crate::{Error, LayerKind, LinearShape, LoraConfig};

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

/// The settings, and the places of what they train in each of the model's layers.
#[derive(Debug)]
pub(crate) struct Layout {
    pub config: LoraConfig,
    /// The model's layers, with the embedding and the head at the adapter's size.
    pub layers: Vec<LinearShape>,
    /// A head that shares the embedding's factors has its place, and likewise in `wholes`.
    pub slots: Vec<Option<Slot>>,
    pub rows: Vec<TokenRows>,
    pub wholes: Vec<Option<Range<usize>>>,
    pub length: usize,
}

impl Layout {
    pub fn new(config: LoraConfig, model: &[LinearShape]) -> Result<Self, Error> {
        config.validate()?;
        let (mut config, training) = choose(config, model)?;
        make_room_for_new_tokens(&mut config, model);
        let mut layers = model.to_vec();
        for table in layers.iter_mut().filter(|layer| layer.is_table()) {
            table.dims[0] = config.vocabulary.unwrap_or(table.dims[0]);
        }
        let (slots, rows, wholes) = Default::default();
        let mut layout = Self { config, layers, slots, rows, wholes, length: 0 };
        // Stored optimiser states depend on this order.
        layout.place_factors(&training)?;
        layout.place_rows(&training)?;
        layout.place_wholes(&training);
        Ok(layout)
    }

    fn take(&mut self, count: usize) -> Range<usize> {
        self.length += count;
        self.length - count..self.length
    }

    /// The layer whose trained values `layer` has in place of its own.
    pub fn twin(&self, layer: usize) -> Option<usize> {
        let is_shared = self.config.ensure_weight_tying && self.layers[layer].kind == LayerKind::TiedHead;
        self.embedding().filter(|_| is_shared)
    }

    pub fn embedding(&self) -> Option<usize> {
        self.layers.iter().position(|layer| layer.kind == LayerKind::Embedding)
    }

    pub fn head(&self) -> Option<usize> {
        self.layers.iter().position(|layer| matches!(layer.kind, LayerKind::Head | LayerKind::TiedHead))
    }

    fn place_factors(&mut self, training: &[Training]) -> Result<(), Error> {
        let names: Vec<_> = self.layers.iter().map(|layer| layer.name.as_str()).collect();
        let (sizes, is_decomposed) = (self.config.sizes(&names)?, self.config.decomposed);
        for (index, (rank, scale)) in sizes.into_iter().enumerate() {
            let layer = self.layers[index].clone();
            if training[index] != Training::LowRank {
                self.slots.push(None);
                continue;
            }
            if layer.is_parameter() && (self.config.dropout > 0.0 || is_decomposed) {
                let setting = if is_decomposed { "DoRA" } else { "dropout" };
                return Err(Error::BareParameter { name: layer.name, setting });
            }
            if layer.is_table() && is_decomposed {
                let allowed =
                    "off where the embedding or the head has factors; make those modules to save".into();
                return Err(Error::Setting { setting: "DoRA", value: "on".into(), allowed });
            }
            let shared = self.twin(index).and_then(|twin| self.slots[twin].as_ref());
            let low_rank = shared.map_or(LowRank::new(self.length, rank, scale), |slot| slot.low_rank);
            let slot = Slot { layer, low_rank, is_decomposed };
            self.length = self.length.max(slot.magnitudes().end);
            self.slots.push(Some(slot));
        }
        Ok(())
    }

    fn place_rows(&mut self, training: &[Training]) -> Result<(), Error> {
        let refuse = |tokens: &[u32], allowed| Error::Setting {
            setting: "trainable tokens",
            value: format!("{tokens:?}"),
            allowed,
        };
        let tables = [self.embedding(), self.head()];
        let is_tied = tables[1].is_some_and(|head| self.layers[head].kind == LayerKind::TiedHead);
        let mut lists = [&mut self.config.embedding_tokens, &mut self.config.head_tokens].map(std::mem::take);
        for (table, tokens) in tables.into_iter().zip(&mut lists).filter(|(_, tokens)| !tokens.is_empty()) {
            let table = table.ok_or_else(|| refuse(tokens, "none in a model with no such table".into()))?;
            let (vocabulary, distinct) =
                (self.layers[table].dims[0], BTreeSet::from_iter(tokens.iter()).len());
            if distinct < tokens.len() || tokens.iter().any(|token| *token as usize >= vocabulary) {
                return Err(refuse(tokens, format!("different tokens, each below {vocabulary}")));
            }
            // Its rows are all trained already.
            if training[table] == Training::Whole {
                tokens.clear();
            }
        }
        for (table, tokens) in tables.into_iter().zip(&lists).filter(|(_, tokens)| !tokens.is_empty()) {
            let mut touched = tables.into_iter().filter(|other| is_tied || *other == table).flatten();
            if let Some(other) = touched.find(|other| training[*other] != Training::Frozen) {
                return Err(Error::RowsOfAdaptedTable { name: self.layers[other].name.clone() });
            }
            if is_tied && table == tables[1] {
                if *tokens == lists[0] {
                    continue;
                }
                return Err(refuse(
                    tokens,
                    "the same for the embedding and the head, which this model ties".into(),
                ));
            }
            let layer = table.expect("a table with tokens is there");
            let place = self.take(tokens.len() * self.layers[layer].dims[1]);
            self.rows.push(TokenRows { layer, tokens: tokens.clone(), place });
        }
        [self.config.embedding_tokens, self.config.head_tokens] = lists;
        Ok(())
    }

    fn place_wholes(&mut self, training: &[Training]) {
        for (index, own) in training.iter().enumerate() {
            let place = match self.twin(index) {
                Some(twin) => self.wholes[twin].clone(),
                None => {
                    (*own == Training::Whole).then(|| self.take(self.layers[index].dims.iter().product()))
                }
            };
            self.wholes.push(place);
        }
    }

    /// A tied head has the embedding's.
    pub fn token_rows(&self, layer: usize) -> Option<&TokenRows> {
        let owner = if self.layers[layer].kind == LayerKind::TiedHead { self.embedding()? } else { layer };
        self.rows.iter().find(|rows| rows.layer == owner)
    }

    pub fn adapted(&self) -> impl Iterator<Item = &Slot> {
        self.slots.iter().flatten()
    }

    /// The layers that are trained whole, with their places.
    pub fn whole_layers(&self) -> impl Iterator<Item = (&LinearShape, &Range<usize>)> {
        self.layers.iter().zip(&self.wholes).filter_map(|(layer, place)| Some((layer, place.as_ref()?)))
    }

    /// Checks that every row past those of the `model` is trained, or is in a table that `is_saved`.
    pub fn require_rows(&self, model: &[LinearShape], is_saved: impl Fn(usize) -> bool) -> Result<(), Error> {
        for (index, (own, frozen)) in self.layers.iter().zip(model).enumerate() {
            let tokens = self.token_rows(index).map_or(&[][..], |rows| &rows.tokens);
            let known = frozen.dims[0] + tokens.iter().filter(|id| **id as usize >= frozen.dims[0]).count();
            if known < own.dims[0] && self.wholes[index].is_none() && !is_saved(index) {
                return Err(Error::MissingRows { name: own.name.clone(), vocabulary: own.dims[0] });
            }
        }
        Ok(())
    }
}

/// Grows the vocabulary if need be, and has the rows of new tokens trained, with any that lie in between.
fn make_room_for_new_tokens(config: &mut LoraConfig, model: &[LinearShape]) {
    let ids = || config.new_tokens.iter().map(|token| token.id);
    let Some(last) = ids().max() else { return };
    let rows = model.iter().find(|layer| layer.is_table()).map_or(usize::MAX, |table| table.dims[0]);
    let grown = u32::try_from(rows).unwrap_or(u32::MAX)..=last;
    let wanted: Vec<u32> = ids().chain(grown.clone()).collect();
    for tokens in [&mut config.embedding_tokens, &mut config.head_tokens] {
        let mut known: BTreeSet<u32> = tokens.iter().copied().collect();
        tokens.extend(wanted.iter().filter(|id| known.insert(**id)));
    }
    if !grown.is_empty() {
        config.vocabulary = Some(last as usize + 1);
    }
}

/// What an adapter trains in a model.
#[derive(Debug, Clone)]
#[non_exhaustive]
pub struct Extent {
    /// The number of trainable parameters.
    pub parameters: usize,
    /// Its rank in each of the model's layers, or 0.
    pub ranks: Vec<usize>,
    /// Whether it trains each of them whole.
    pub is_whole: Vec<bool>,
    /// The settings, with every choice made.
    pub config: LoraConfig,
}

impl LoraConfig {
    /// What an adapter with these settings trains in a model with `layers`.
    pub fn extent(&self, layers: &[LinearShape]) -> Result<Extent, Error> {
        let Layout { config, slots, wholes, length, .. } = Layout::new(self.clone(), layers)?;
        let ranks = slots.iter().map(|slot| slot.as_ref().map_or(0, |slot| slot.low_rank.rank)).collect();
        Ok(Extent {
            parameters: length,
            ranks,
            is_whole: wholes.iter().map(Option::is_some).collect(),
            config,
        })
    }
}
