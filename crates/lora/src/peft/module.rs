//! PEFT's files for a burn module of any shape, whose layers are named by the paths of their fields.

use std::collections::HashMap;
use std::path::Path;

use burn::module::{Module, ModuleMapper, ModuleVisitor, Param};
use burn::tensor::backend::Backend;
use burn::tensor::{DType, Tensor, TensorData};
use kernels::to_floats;

use super::saved::Matching;
use super::{PREFIX, SavedAdapter, settings, write};
use crate::layer::trainable;
use crate::layout::Layout;
use crate::{Error, KeyStyle, LinearShape, LoraConfig, Targets};

/// The types of layer, as burn's visitors name them.
const ADAPTED: &str = "Struct:LoraLinear";
const DENSE: &str = "Struct:Linear";

/// The way from a module to one of its parameters: each field, and the type that has it.
#[derive(Default)]
struct FieldPath(Vec<(String, String)>);

impl FieldPath {
    /// The layer's name as PyTorch would spell it, and the parameter's own, if the layer is of type `kind`.
    fn in_layer(&self, kind: &str) -> Option<(String, &str)> {
        let ((field, _), above) = self.0.split_last().filter(|((_, owner), _)| owner == kind)?;
        // An enum's variant is no level in PyTorch, and an adapted layer has its base's name.
        let levels = above.iter().filter(|(_, owner)| !owner.starts_with("Enum:") && owner != ADAPTED);
        Some((levels.map(|(name, _)| name.as_str()).collect::<Vec<_>>().join("."), field))
    }
}

/// Hands each float parameter of the layers of one type to `act`, with its layer's name and its own.
struct Walk<F> {
    kind: &'static str,
    path: FieldPath,
    act: F,
}

impl<B: Backend, F: FnMut(String, &str, Tensor<B, 2>)> ModuleVisitor<B> for Walk<F> {
    fn enter_module(&mut self, name: &str, owner: &str) {
        self.path.0.push((name.into(), owner.into()));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.0.pop();
    }

    fn visit_float<const D: usize>(&mut self, param: &Param<Tensor<B, D>>) {
        if let Some((layer, field)) = self.path.in_layer(self.kind) {
            (self.act)(layer, field, param.val().detach().reshape([param.dims()[0] as i64, -1]));
        }
    }
}

/// Here `act` gives the parameter's new values, if it has any.
impl<B: Backend, F: FnMut(String, &str) -> Option<TensorData>> ModuleMapper<B> for Walk<F> {
    fn enter_module(&mut self, name: &str, owner: &str) {
        self.path.0.push((name.into(), owner.into()));
    }

    fn exit_module(&mut self, _: &str, _: &str) {
        self.path.0.pop();
    }

    fn map_float<const D: usize>(&mut self, param: Param<Tensor<B, D>>) -> Param<Tensor<B, D>> {
        let Some((layer, field)) = self.path.in_layer(self.kind) else { return param };
        let Some(data) = (self.act)(layer, field) else { return param };
        let value = Tensor::from_data(data, (&param.device(), param.dtype()));
        match field {
            "a" | "b" => trainable(param.id, value),
            _ => param.map(|old| value.set_require_grad(old.is_require_grad())),
        }
    }
}

/// A layer's name, and some of its parameters as matrices.
type Layer<B, const N: usize> = (String, [Tensor<B, 2>; N]);

/// The layers of type `kind`, each with its parameters `fields`, which are in the order of their declaration.
fn layers<B: Backend, const N: usize>(
    module: &impl Module<B>,
    kind: &'static str,
    fields: [&str; N],
) -> Result<Vec<Layer<B, N>>, Error> {
    let (mut layers, mut found) = (Vec::new(), Vec::new());
    let act = |layer, field: &str, value| {
        if field == fields[found.len()] {
            found.push(value);
        }
        if found.len() == N {
            layers.extend(std::mem::take(&mut found).try_into().map(|own| (layer, own)));
        }
    };
    module.visit(&mut Walk { kind, path: FieldPath::default(), act });
    // A layer on its own has no name.
    if layers.first().is_none_or(|(name, _): &(String, _)| name.is_empty()) {
        return Err(Error::NoLayers { kind: kind.trim_start_matches("Struct:") });
    }
    Ok(layers)
}

/// `module` with other values, by layer and field, in its layers of type `kind`.
fn replace<B: Backend, M: Module<B>>(
    module: M,
    kind: &'static str,
    act: impl FnMut(String, &str) -> Option<TensorData>,
) -> M {
    module.map(&mut Walk { kind, path: FieldPath::default(), act })
}

fn shapes<B: Backend>(adapted: &[Layer<B, 3>]) -> Vec<LinearShape> {
    adapted.iter().map(|(name, [a, b, _])| LinearShape::new(name, [b.dims()[0], a.dims()[1]])).collect()
}

fn transposed(values: &[f32], [rows, columns]: [usize; 2]) -> TensorData {
    let values = (0..rows * columns).map(|at| values[at % rows * columns + at / rows]).collect();
    TensorData::new::<f32, _>(values, [columns, rows])
}

/// Writes every [`LoraLinear`](crate::LoraLinear) of `module` into `folder` as PEFT's two files.
///
/// A layer's name is the path of its field, such as `blocks.0.query`, so PEFT puts it on the PyTorch module
/// with the same attributes. Layers may differ in rank and alpha. Dropout is not saved. `base_model` is
/// recorded as the model that the adapter belongs to.
pub fn save_peft<B: Backend>(
    module: &impl Module<B>,
    folder: impl AsRef<Path>,
    base_model: &str,
) -> Result<(), Error> {
    let (folder, adapted) = (folder.as_ref(), layers(module, ADAPTED, ["a", "b", "alpha"])?);
    let (shapes, mut config, mut values) = (shapes(&adapted), None, Vec::new());
    for (name, [a, b, alpha]) in adapted {
        let (rank, alpha) = (a.dims()[0], f64::from(to_floats(alpha)[0]));
        let config = config.get_or_insert_with(|| LoraConfig::new(rank).with_alpha(alpha));
        let pattern = format!("^{}", regex::escape(&name));
        config.rank_patterns.extend((rank != config.rank).then(|| (pattern.clone(), rank)));
        config.alpha_patterns.extend((alpha != config.alpha).then_some((pattern, alpha)));
        if name.starts_with("model.language_model.") {
            config.key_style = KeyStyle::Multimodal;
        }
        values.extend([a, b.transpose()].into_iter().flat_map(to_floats));
    }
    let targets = Targets::Names(shapes.iter().map(|shape| shape.name.clone()).collect());
    let layout = Layout::new(config.expect("there is a layer").with_targets(targets), &shapes)?;
    std::fs::create_dir_all(folder).map_err(|cause| Error::Folder { folder: folder.into(), cause })?;
    // With a task, PEFT would ask the module for the methods of a transformers model.
    write(&layout, &values, Vec::new(), &settings::describe(&layout, base_model, None), folder)
}

/// Gives every [`LoraLinear`](crate::LoraLinear) of `module` its factors, rank and alpha from PEFT's files
/// in `folder`. The files must adapt exactly those layers, named as by [`save_peft`].
pub fn load_peft<B: Backend, M: Module<B>>(module: M, folder: impl AsRef<Path>) -> Result<M, Error> {
    let shapes = shapes(&layers(&module, ADAPTED, ["a", "b", "alpha"])?);
    let mut saved = SavedAdapter::open_matching(folder.as_ref(), &shapes, Matching::Tensors)?;
    if saved.config().decomposed {
        let allowed = "off to load an adapter into layers; `merge_peft` takes it".into();
        return Err(Error::Setting { setting: "DoRA", value: "on".into(), allowed });
    }
    let (values, mut loaded) = (saved.read(0..saved.layout.length)?, HashMap::new());
    for (LinearShape { name, dims: [outputs, inputs], .. }, slot) in
        shapes.into_iter().zip(&saved.layout.slots)
    {
        let Some(slot) = slot else {
            let (path, name) = (saved.file.path().into(), format!("{PREFIX}{name}.lora_A.weight"));
            return Err(Error::Mismatch { path, name, fault: "is missing".into() });
        };
        let rank = slot.low_rank.rank;
        let own = [
            ("a", TensorData::new(values[slot.a(0)].to_vec(), [rank, inputs])),
            ("b", transposed(&values[slot.b(0)], [rank, outputs])),
            ("alpha", TensorData::from([slot.low_rank.scale * rank as f32])),
        ];
        loaded.insert(name, HashMap::from(own));
    }
    Ok(replace(module, ADAPTED, |layer, field| loaded.get_mut(&layer)?.remove(field)))
}

/// Adds the adapter in `folder`, DoRA too, to the weights of `module`'s `Linear` layers, which are named as
/// by [`save_peft`]. Every layer that it adapts must be among them.
pub fn merge_peft<B: Backend, M: Module<B>>(module: M, folder: impl AsRef<Path>) -> Result<M, Error> {
    let weights = layers(&module, DENSE, ["weight"])?;
    let shape = |(name, [weight]): &Layer<B, 1>| {
        let [inputs, outputs] = weight.dims();
        LinearShape::new(name, [outputs, inputs])
    };
    let shapes: Vec<_> = weights.iter().map(shape).collect();
    let mut saved = SavedAdapter::open_matching(folder.as_ref(), &shapes, Matching::Tensors)?;
    let mut pending = HashMap::new();
    for (index, (name, [weight])) in weights.into_iter().enumerate() {
        if let Some(change) = saved.changes(index)?.pop() {
            pending.insert(name, (weight, change));
        }
    }
    // One weight at a time, so that the model is never held twice.
    Ok(replace(module, DENSE, |layer, field| {
        let (weight, change) = (field == "weight").then(|| pending.remove(&layer))??;
        let ([inputs, outputs], mut rows) = (weight.dims(), to_floats(weight.cast(DType::F32).transpose()));
        rows.chunks_mut(inputs).enumerate().for_each(|(index, row)| change.merge_row(index, row));
        Some(transposed(&rows, [outputs, inputs]))
    }))
}
