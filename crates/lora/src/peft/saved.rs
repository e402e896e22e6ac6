//! An adapter on disk, read one layer at a time.

use std::collections::BTreeMap;
use std::ops::Range;
use std::path::Path;

use tensor_file::TensorFile;

use super::settings::Settings;
use super::{CONFIG_FILE, PICKLED_WEIGHTS_FILE, PREFIX, Stored, WEIGHTS_FILE, tensors};
use crate::layout::Layout;
use crate::{Change, Error, KeyStyle, LayerKind, LinearShape, LoraConfig, Targets};

/// PEFT's files, checked against a model's layers. Factors stay on disk until they are asked for.
#[derive(Debug)]
pub struct SavedAdapter {
    pub(super) layout: Layout,
    pub(super) file: TensorFile,
    /// Each tensor's name in the file, by its plain name.
    names: BTreeMap<String, String>,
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

        let is_stored = |layer: &&LinearShape| {
            layer.kind == LayerKind::Module
                && unused.contains_key(&plain(&format!("{}.lora_A.weight", layer.name)))
        };
        let stored =
            Targets::Names(layers.iter().filter(is_stored).map(|layer| layer.name.clone()).collect());
        let targets = targets.filter(|targets| targets.select(layers).is_ok()).unwrap_or(stored);
        if targets == Targets::Names(Vec::new()) && config.target_parameters.is_empty() {
            return Err(mismatch(unused.into_values().next().unwrap_or_default(), "fits no layer"));
        }
        let targets = match targets {
            Targets::Names(names) if matching == Matching::Tensors => {
                Targets::Pattern(names.iter().map(|name| regex::escape(name)).collect::<Vec<_>>().join("|"))
            }
            targets => targets,
        };
        let layout = Layout::new(LoraConfig { targets, ..config }, layers)?;

        for Stored { name, shape, .. } in tensors(&layout) {
            let name = unused.remove(&plain(&name)).unwrap_or(format!("{PREFIX}{name}"));
            match file.shape(&name) {
                None => return Err(mismatch(name, "is missing")),
                Some(found) if found != shape => {
                    return Err(mismatch(name, &format!("has shape {found:?}, not {shape:?}")));
                }
                Some(_) => {}
            }
        }
        match unused.into_values().next() {
            Some(name) => Err(mismatch(name, "fits no adapted layer")),
            None => Ok(Self { layout, file, names }),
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

    /// Its change to each of that layer's matrices. There are none if the layer is not adapted.
    pub fn changes(&mut self, layer: usize) -> Result<Vec<Change>, Error> {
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
            let data = self.file.read(&name)?;
            if !data.dtype.is_float() {
                return Err(Error::Mismatch { path, name, fault: format!("has type {}", data.dtype.name()) });
            }
            for (at, value) in data.iter::<f32>().enumerate() {
                if !value.is_finite() {
                    return Err(Error::NotFinite { path, name });
                }
                values[place(at) - stretch.start] = value;
            }
        }
        Ok(values)
    }
}

fn is_vision(name: &str) -> bool {
    name.starts_with("model.visual.")
}
