//! An adapter on disk, read one layer at a time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use burn::tensor::TensorData;
use tensor_file::TensorFile;

use super::settings::Settings;
use super::{
    CONFIG_FILE, FROZEN_WEIGHTS, PICKLED_WEIGHTS_FILE, PREFIX, Stored, TRAINED_ROWS, WEIGHTS_FILE, tensors,
};
use crate::layout::Layout;
use crate::targets::is_named;
use crate::{Change, Error, KeyStyle, LayerKind, LinearShape, LoraConfig, Targets};

/// PEFT's files, checked against a model's layers. Factors stay on disk until they are asked for.
#[derive(Debug)]
pub struct SavedAdapter {
    pub(super) layout: Layout,
    pub(super) file: TensorFile,
    /// Each tensor's name in the file, by its plain name.
    names: BTreeMap<String, String>,
    /// The names of the frozen tables in the file, by their layers.
    saved_tables: BTreeMap<usize, String>,
}

/// What says which layers are adapted.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Matching {
    /// The settings' targets, where they can.
    Targets,
    /// The tensors' whole names, for modules in which one layer's name may be the end of another's.
    Tensors,
}

fn plain(name: &str) -> String {
    KeyStyle::Text.spell(name.strip_prefix(PREFIX).unwrap_or(name))
}

/// The rows that an adapter's tables have, if not the model's. `shape` gives that of a tensor in its file.
fn vocabulary<'a>(
    config: &LoraConfig,
    layers: &[LinearShape],
    shape: impl Fn(&str) -> Option<&'a [usize]>,
) -> Option<usize> {
    let tables = || layers.iter().filter(|layer| layer.is_table());
    let [rows, width] = tables().next()?.dims;
    let names = tables().flat_map(|table| FROZEN_WEIGHTS.map(|end| format!("{}{end}", table.name)));
    let stored = names
        .filter_map(|name| shape(&name))
        .find(|shape| matches!(shape, [count, own] if *count > 0 && *own == width));
    let needed = config.embedding_tokens.iter().chain(&config.head_tokens).map(|token| *token as usize + 1);
    Some(stored.map_or_else(|| needed.fold(rows, usize::max), |shape| shape[0])).filter(|own| *own != rows)
}

impl SavedAdapter {
    /// Opens the adapter in `folder`, for a model with `layers`.
    pub fn open(folder: &Path, layers: &[LinearShape]) -> Result<Self, Error> {
        Self::open_matching(folder, layers, Matching::Targets)
    }

    pub(super) fn open_matching(
        folder: &Path,
        layers: &[LinearShape],
        matching: Matching,
    ) -> Result<Self, Error> {
        let config_path = folder.join(CONFIG_FILE);
        if !config_path.exists() {
            return Err(Error::NotAnAdapter { folder: folder.into() });
        }
        let settings = Settings::open(&config_path)?;
        let targets = settings.targets().filter(|_| matching == Matching::Targets);
        let mut config = settings.into_config()?;
        let paths = [WEIGHTS_FILE, PICKLED_WEIGHTS_FILE].map(|file| folder.join(file));
        let file = TensorFile::open(paths.iter().find(|path| path.exists()).unwrap_or(&paths[0]))?;
        let names: BTreeMap<_, _> = file.names().into_iter().map(|name| (plain(&name), name)).collect();
        let mut unused = names.clone();
        unused.retain(|name, _| !is_vision(name));
        if names.len() < file.names().len() {
            config.key_style = KeyStyle::Both;
        } else if unused.values().any(|name| name.contains(".language_model.")) {
            config.key_style = KeyStyle::Multimodal;
        }
        let mismatch =
            |name, fault: &str| Error::Mismatch { path: file.path().into(), name, fault: fault.into() };

        let has = |name: String| unused.contains_key(&plain(&name));
        let has_factors = |layer: &&LinearShape| {
            !layer.is_parameter()
                && [".lora_A.weight", ".lora_embedding_A"]
                    .iter()
                    .any(|end| has(format!("{}{end}", layer.name)))
        };
        let stored =
            Targets::Names(layers.iter().filter(has_factors).map(|layer| layer.name.clone()).collect());
        let targets = targets.filter(|targets| targets.select(layers).is_ok()).unwrap_or(stored);
        if targets == Targets::Names(Vec::new()) && config.target_parameters.is_empty() {
            return Err(mismatch(unused.into_values().next().unwrap_or_default(), "fits no layer"));
        }
        // Earlier releases listed the embedding and the head, and left them alone.
        let untouched = layers.iter().filter(|layer| layer.is_table() && !has_factors(layer));
        let untouched: Vec<_> = untouched.map(|layer| layer.name.clone()).collect();
        config.exclude_modules = (!untouched.is_empty()).then_some(Targets::Names(untouched));

        // The list may name containers, and modules that this model lacks.
        let listed = std::mem::take(&mut config.modules_to_save);
        let is_listed = |tensor: &str| {
            tensor.match_indices('.').any(|(dot, _)| listed.iter().any(|name| is_named(&tensor[..dot], name)))
        };
        let whole = layers.iter().filter(|layer| is_listed(&layer.tensor_name()));
        config.modules_to_save = whole.filter_map(LinearShape::module).map(String::from).collect();
        config.vocabulary = vocabulary(&config, layers, |name| file.shape(unused.get(&plain(name))?));
        let targets = match targets {
            Targets::Names(names) if matching == Matching::Tensors => {
                Targets::Pattern(names.iter().map(|name| regex::escape(name)).collect::<Vec<_>>().join("|"))
            }
            targets => targets,
        };
        let layout = Layout::new(LoraConfig { targets, ..config }, layers)?;

        let check = |name: String, shape: &[usize]| match file.shape(&name) {
            None => Err(mismatch(name, "is missing")),
            Some(found) if found != shape => {
                Err(mismatch(name, &format!("has shape {found:?}, not {shape:?}")))
            }
            Some(_) => Ok(name),
        };
        for Stored { name, shape, .. } in tensors(&layout) {
            check(unused.remove(&plain(&name)).unwrap_or(format!("{PREFIX}{name}")), &shape)?;
        }
        let mut saved_tables = BTreeMap::new();
        for (index, table) in layout.layers.iter().enumerate().filter(|(_, layer)| layer.is_table()) {
            let mut take = |end: &str| unused.remove(&plain(&format!("{}{end}", table.name)));
            for name in FROZEN_WEIGHTS.into_iter().filter_map(&mut take) {
                saved_tables.insert(index, check(name, &table.dims)?);
            }
            // In saving a table, PEFT saves all else that its wrapper holds.
            let copies: &[&str] = match (&layout.wholes[index], layout.token_rows(index)) {
                (Some(_), _) => &[".original_module.weight", ".modules_to_save.weight"],
                (None, Some(_)) => &[TRAINED_ROWS],
                (None, None) => &[],
            };
            copies.iter().for_each(|end| drop(take(end)));
        }
        // PEFT loads either into the one weight that both have.
        let tied_head = layout.head().filter(|head| layers[*head].kind == LayerKind::TiedHead);
        if let Some((either, both)) =
            saved_tables.values().next().cloned().zip(layout.embedding().zip(tied_head))
        {
            for table in <[usize; 2]>::from(both).into_iter().filter(|table| layout.wholes[*table].is_none())
            {
                saved_tables.entry(table).or_insert(either.clone());
            }
        }
        match unused.into_iter().next() {
            Some((own, name)) if is_listed(&own) => {
                Err(Error::UnsupportedModule { path: file.path().into(), name })
            }
            Some((_, name)) => Err(mismatch(name, "fits no adapted layer")),
            None => {
                layout.require_rows(layers, |table| saved_tables.contains_key(&table))?;
                Ok(Self { layout, file, names, saved_tables })
            }
        }
    }

    /// Its settings.
    pub fn config(&self) -> &LoraConfig {
        &self.layout.config
    }

    /// Whether it also has factors for a vision tower, which are left out.
    pub fn adapts_vision(&self) -> bool {
        self.names.keys().any(|name| is_vision(name))
    }

    /// The rank of its change to the model's `layer`th layer, if it has one. Each trained row counts as one.
    pub fn rank(&self, layer: usize) -> Option<usize> {
        let rows = || self.layout.token_rows(layer).map(|rows| rows.tokens.len());
        self.layout.slots[layer].as_ref().map(|slot| slot.low_rank.rank).or_else(rows)
    }

    /// Whether it replaces all of that layer.
    pub fn is_whole(&self, layer: usize) -> bool {
        self.layout.wholes[layer].is_some()
    }

    /// Whether it has a [`saved_table`](Self::saved_table) for that layer.
    pub fn has_saved_table(&self, layer: usize) -> bool {
        self.saved_tables.contains_key(&layer)
    }

    /// The frozen embedding or head that PEFT saved with it. Its change is to that, and not to the model's.
    pub fn saved_table(&mut self, layer: usize) -> Result<Option<TensorData>, Error> {
        let Some(name) = self.saved_tables.get(&layer).cloned() else { return Ok(None) };
        let data = read_floats(&mut self.file, &name)?;
        if data.iter().all(f32::is_finite) {
            return Ok(Some(data));
        }
        Err(Error::NotFinite { path: self.file.path().into(), name })
    }

    /// Whether a model with a tied head still has one when the adapter is merged into it.
    pub fn keeps_tie(&mut self) -> Result<bool, Error> {
        let Some((embedding, head)) = self.layout.embedding().zip(self.layout.head()) else {
            return Ok(true);
        };
        let is_adapted = |table: usize| self.layout.slots[table].is_some() || self.is_whole(table);
        if (is_adapted(embedding) || is_adapted(head)) && self.layout.twin(head).is_none() {
            return Ok(false);
        }
        Ok(self.saved_table(embedding)? == self.saved_table(head)?)
    }

    /// Its change to each of that layer's matrices. There are none if the layer is not adapted.
    pub fn changes(&mut self, layer: usize) -> Result<Vec<Change>, Error> {
        if let Some(place) = self.layout.wholes[layer].clone() {
            return Ok(vec![Change::Whole { values: self.read(place)? }]);
        }
        if let Some(rows) = self.layout.token_rows(layer).cloned() {
            return Ok(vec![Change::Rows { values: self.read(rows.place)?, tokens: rows.tokens }]);
        }
        let Some(slot) = self.layout.slots[layer].clone() else { return Ok(Vec::new()) };
        let (start, rank, outputs) = (slot.a(0).start, slot.low_rank.rank, slot.layer.dims[0]);
        let values = self.read(start..slot.magnitudes().end)?;
        let part = |place: Range<usize>| &values[place.start - start..place.end - start];
        let change = |copy| {
            let (transposed, scale) = (part(slot.b(copy)), slot.low_rank.scale);
            Change::LowRank {
                rank,
                a: part(slot.a(copy)).to_vec(),
                b: (0..outputs * rank)
                    .map(|at| scale * transposed[at % rank * outputs + at / rank])
                    .collect(),
                magnitudes: self.layout.config.decomposed.then(|| part(slot.magnitudes()).to_vec()),
            }
        };
        Ok((0..slot.layer.copies()).map(change).collect())
    }

    /// A stretch of the adapter's buffer that holds whole layers.
    pub(super) fn read(&mut self, stretch: Range<usize>) -> Result<Vec<f32>, Error> {
        let (mut values, path) = (vec![0.0; stretch.len()], self.file.path().to_owned());
        for Stored { name, place, .. } in tensors(&self.layout) {
            if !stretch.contains(&place(0)) {
                continue;
            }
            let name = self.names[&plain(&name)].clone();
            for (at, value) in read_floats(&mut self.file, &name)?.iter::<f32>().enumerate() {
                if !value.is_finite() {
                    return Err(Error::NotFinite { path, name });
                }
                values[place(at) - stretch.start] = value;
            }
        }
        Ok(values)
    }
}

fn read_floats(file: &mut TensorFile, name: &str) -> Result<TensorData, Error> {
    let data = file.read(name)?;
    if data.dtype.is_float() {
        return Ok(data);
    }
    let fault = format!("has type {}", data.dtype.name());
    Err(Error::Mismatch { path: file.path().into(), name: name.into(), fault })
}

fn is_vision(name: &str) -> bool {
    let parts = ["visual", "vision_", "multi_modal_projector", "audio_tower", "embed_vision", "embed_audio"];
    parts.iter().any(|part| name.strip_prefix("model.").unwrap_or(name).starts_with(part))
}
