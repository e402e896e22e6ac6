//! A checkpoint and an adapter, as the matrices that training computed with.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use burn::tensor::{DType, TensorData};
use lora::{Change, LayerKind, SavedAdapter};
use models::description::MatrixSpec;
use models::{Quantization, is_auxiliary};
use nf4_quant::{Int8Matrix, Nf4Matrix};

use crate::checkpoint::Checkpoint;
use crate::config::Config;
use crate::feedback::Feedback;
use crate::matrix::{Form, Matrix, Sums};
use crate::{Base, Error, Export, Result};

/// How the matrices are made and rounded.
#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) struct Recipe {
    pub base: Base,
    pub rounding: Rounding,
}

#[derive(Debug, Clone, Copy, PartialEq)]
pub(crate) enum Rounding {
    /// With no regard to the layer's inputs.
    Plain,
    /// Each weight makes up for the errors of those before it.
    Feedback,
    /// For weights near NF4's levels, which feedback would leave there: at random, and then the blocks' scales
    /// make up for the errors.
    Stochastic,
}

impl Recipe {
    /// In f32, this gives the model that was trained.
    pub const TRAINED: Self = Self { base: Base::Dequantized, rounding: Rounding::Plain };
}

pub(crate) struct Weights {
    pub config: Config,
    pub checkpoint: Checkpoint,
    /// The decoder's modules, its routers and experts, any per-layer table, the embedding, and the head unless it is tied.
    pub layers: Vec<MatrixSpec>,
    /// The tensors that are part of no layer: norms, biases, and what training skips.
    pub others: Vec<String>,
    pub adapter: Option<SavedAdapter>,
    pub is_tied: bool,
    pub sums: Sums,
    /// What training did to the floats of the checkpoint.
    quantization: Quantization,
    /// Whether the checkpoint is in NF4 or int8.
    is_quantized: bool,
    /// Whether it is floats that were NF4 before an adapter was merged into them.
    pub holds_merge: bool,
    pub recipe: Recipe,
    /// By the name of each linear module.
    pub feedback: BTreeMap<String, Arc<Feedback>>,
    /// The last layer's, since a stack's matrices are asked for one by one.
    changes: Option<(usize, Vec<Arc<Change>>)>,
}

impl Weights {
    pub fn open(export: &Export<'_>, warnings: &mut Vec<String>) -> Result<Self> {
        let (config, mut checkpoint) = (Config::load(export.model)?, Checkpoint::open(export.model)?);
        let model = &config.model;
        let [embedding, head] = [&model.embedding, &model.head].map(MatrixSpec::tensor_name);
        let is_tied = model.tied_head
            && (!checkpoint.has(&head) || checkpoint.read(&head)? == checkpoint.read(&embedding)?);
        let mut layers: Vec<_> = model.matrices().cloned().collect();
        layers.sort_by_key(|layer| layer.kind != LayerKind::Module);
        layers.extend(model.layer_embeddings.iter().map(|own| own.table.clone()));
        layers.push(model.embedding.clone());
        layers.extend((!is_tied).then(|| model.head.clone()));

        let is_quantized = checkpoint.names().any(|name| !is_auxiliary(name) && checkpoint.is_packed(name));
        if is_quantized && export.base == Some(Base::Original) {
            return Err(Error::Usage(format!(
                "{} is already quantised, so it has no original weights; name the model that it was made \
                 from, or choose the dequantized base",
                export.model.display()
            )));
        }
        // The tables come before the vectors, so that each of `layers` has the same index to the adapter.
        let mut shapes = model.vectors_and_tables(is_tied);
        shapes.rotate_right(2);
        shapes.splice(0..0, layers.iter().map(MatrixSpec::linear_shape).filter(|shape| !shape.is_table()));
        let adapter = export.adapter.map(|folder| SavedAdapter::open(folder, &shapes)).transpose()?;
        if adapter.as_ref().is_some_and(SavedAdapter::adapts_vision) {
            warnings
                .push("the adapter's factors for the vision tower are left out; PEFT can merge those".into());
        }
        let mut weights = Self {
            config,
            checkpoint,
            layers,
            others: Vec::new(),
            adapter,
            is_tied,
            sums: Sums::default(),
            quantization: if is_quantized { Quantization::None } else { export.quantization },
            is_quantized,
            holds_merge: false,
            recipe: Recipe { base: export.base.unwrap_or(Base::Dequantized), rounding: Rounding::Plain },
            feedback: BTreeMap::new(),
            changes: None,
        };
        weights.others = weights.check()?;
        weights.follow_adapter(&shapes)?;
        weights.holds_merge = models::lies_on_nf4_grid(export.model)?;
        Ok(weights)
    }

    /// The type of most of the checkpoint's floats.
    pub fn usual_dtype(&self) -> Result<DType> {
        Ok(self.checkpoint.outline(&self.config.model.embedding.tensor_name())?.dtype)
    }

    /// Whether training held other weights than the checkpoint's.
    pub fn has_two_bases(&self) -> bool {
        self.adapter.is_some() && self.quantization != Quantization::None
    }

    /// Whether matrices that are merged into `base` lie on or near NF4's levels.
    pub fn is_on_nf4_grid(&self, base: Base) -> bool {
        let is_nf4 = self.is_quantized && self.checkpoint.names().any(|name| name.contains(".quant_state."));
        is_nf4 || self.holds_merge || self.quantization == Quantization::Nf4 && base == Base::Dequantized
    }

    /// Checks the checkpoint against the config before anything is written, and lists the other tensors.
    fn check(&self) -> Result<Vec<String>> {
        let (checkpoint, model) = (&self.checkpoint, &self.config.model);
        let mut others: BTreeSet<_> = checkpoint.names().collect();
        others.remove(&model.head.tensor_name());
        for part in checkpoint.names().flat_map(|name| checkpoint.companions(name)) {
            others.remove(&part);
        }
        for (index, layer) in self.layers.iter().enumerate() {
            for copy in 0..layer.copies() {
                for name in self.parts(index, copy) {
                    if !checkpoint.is_packed(&name) {
                        checkpoint.require(&name, &self.part_shape(index))?;
                    }
                    others.remove(&name);
                }
            }
            for part in layer.mxfp4_names().iter().filter(|_| checkpoint.is_mxfp4(&layer.name)) {
                others.remove(part);
            }
        }
        let mut strays = others.clone();
        for vector in model.vectors() {
            checkpoint.require(&vector.name, &vector.shape)?;
            strays.remove(&vector.name);
        }
        match strays.iter().find(|name| !is_auxiliary(name) && !model.ignores(name)) {
            Some(name) => Err(checkpoint.mismatch(name, "has no place in this architecture")),
            None => Ok(others.into_iter().cloned().collect()),
        }
    }

    /// Whether the layer is a stack of experts that the checkpoint has as modules.
    fn is_unfused(&self, layer: &MatrixSpec) -> bool {
        layer.is_stack() && !self.checkpoint.has(&layer.name)
    }

    /// The tensors that hold one of a layer's matrices, top first. A fused stack holds all of them.
    pub fn parts(&self, layer: usize, copy: usize) -> Vec<String> {
        let layer = &self.layers[layer];
        if self.is_unfused(layer) { layer.expert_tensor_names(copy) } else { vec![layer.tensor_name()] }
    }

    /// The shape of each of those, as floats.
    pub fn part_shape(&self, layer: usize) -> Vec<usize> {
        match &self.layers[layer] {
            own if self.is_unfused(own) => vec![own.dims[0] / own.expert_modules.len(), own.dims[1]],
            own => own.stored_shape(),
        }
    }

    /// The rank of the adapter's change to a layer, if it has one.
    pub fn rank(&self, layer: usize) -> Option<usize> {
        self.adapter.as_ref()?.rank(layer)
    }

    /// Whether the adapter changes a layer in any way.
    pub fn is_changed(&self, layer: usize) -> bool {
        let is_replaced = |adapter: &SavedAdapter| adapter.is_whole(layer) || adapter.has_saved_table(layer);
        self.rank(layer).is_some() || self.adapter.as_ref().is_some_and(is_replaced)
    }

    /// Whether a layer is in MXFP4, and can be written so with no loss.
    pub fn is_unchanged_mxfp4(&self, layer: usize) -> bool {
        self.checkpoint.is_mxfp4(&self.layers[layer].name) && !self.is_changed(layer)
    }

    pub fn change(&mut self, layer: usize, copy: usize) -> Result<Option<Arc<Change>>> {
        let Some(adapter) = &mut self.adapter else { return Ok(None) };
        self.changes.take_if(|(last, _)| *last != layer);
        let (_, changes) = match &mut self.changes {
            Some(known) => known,
            none => none.insert((layer, adapter.changes(layer)?.into_iter().map(Arc::new).collect())),
        };
        Ok(changes.get(copy).cloned())
    }

    /// One of a layer's matrices, to be made as the recipe says.
    pub fn matrix(&mut self, layer: usize, copy: usize) -> Result<Matrix> {
        let (names, [rows, columns]) = (self.parts(layer, copy), self.layers[layer].dims);
        let mut stored = Vec::new();
        for name in &names {
            let is_table = self.layers[layer].linear_shape().is_table();
            let form = if is_table { self.table(layer)? } else { self.checkpoint.read_matrix(name, copy)? };
            let form = match form {
                Form::Floats(data) => Form::Floats(self.layers[layer].reordered(data)),
                packed => packed,
            };
            let dims = [rows / names.len(), columns];
            if form.dims() != dims {
                return Err(self
                    .checkpoint
                    .mismatch(name, format!("has shape {:?}, not {dims:?}", form.dims())));
            }
            stored.push(form);
        }
        let own = &self.layers[layer];
        let is_packed = own.is_packable();
        Ok(Matrix {
            quantized: if is_packed { self.quantize(&names[0], &stored)? } else { None },
            feedback: self
                .feedback
                .get(&own.name)
                .filter(|_| self.recipe.rounding != Rounding::Plain)
                .cloned(),
            is_stochastic: self.recipe.rounding == Rounding::Stochastic,
            holds_merge: self.holds_merge && is_packed,
            change: self.change(layer, copy)?,
            is_from_original: self.recipe.base == Base::Original,
            ..Matrix::plain(&names[0], stored)
        })
    }

    /// As in training, an expert's gate and up are quantised as one matrix.
    fn quantize(&self, name: &str, stored: &[Form]) -> Result<Option<Form>> {
        let joined;
        let data = match stored {
            _ if self.quantization == Quantization::None => return Ok(None),
            [Form::Mxfp4(_)] => return Ok(None),
            [Form::Floats(data)] => data,
            [Form::Floats(gate), Form::Floats(up)] if gate.dtype == up.dtype => {
                let bytes = [gate.as_bytes(), up.as_bytes()].concat();
                joined = TensorData::from_bytes_vec(bytes, [2 * gate.shape[0], gate.shape[1]], gate.dtype);
                &joined
            }
            _ => return Err(self.checkpoint.mismatch(name, "has another type than its up_proj")),
        };
        let packed = match self.quantization {
            Quantization::Int8 => Int8Matrix::quantize(data).map(Form::Int8),
            _ => Nf4Matrix::quantize(data).map(Form::Nf4),
        };
        packed.map(Some).map_err(|source| self.checkpoint.unusable(name, source))
    }

    /// Adds a written matrix to the drift. Tables and the head would only dilute it.
    pub fn count(&mut self, layer: usize, sums: Sums) {
        if self.layers[layer].layer.is_some() {
            self.sums += sums;
        }
    }
}
