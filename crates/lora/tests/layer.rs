//! The layer inside a module of a user's own. Nothing here asks more of a backend than `Backend`.

use std::path::Path;

use burn::backend::Autodiff;
use burn::module::{AutodiffModule, Module, Param};
use burn::nn::Linear;
use burn::optim::{GradientsParams, Optimizer, SgdConfig};
use burn::record::{BinBytesRecorder, FullPrecisionSettings, Recorder};
use burn::tensor::backend::{AutodiffBackend, Backend};
use burn::tensor::{Tensor, TensorData};
use burn_ndarray::NdArray;
use kernels::{Cpu, Part, Weight, to_floats};
use lora::{Adapter, Error, LinearShape, LoraConfig, LoraLinear, load_peft, merge_peft, save_peft};
use nf4_quant::Nf4Linear;
use serde_json::{Value, json};
use tensor_file::TensorFile;

type Tracked = Autodiff<NdArray>;

fn wavy<B: Backend, const D: usize>(shape: [usize; D]) -> Tensor<B, D> {
    let values = (0..shape.iter().product()).map(|index| (index as f32).powi(2).sin()).collect();
    Tensor::from_data(TensorData::new::<f32, _>(values, shape), &Default::default())
}

/// From 7 inputs to 5 outputs.
fn dense<B: Backend>() -> Linear<B> {
    Linear { weight: Param::from_tensor(wavy([7, 5])), bias: Some(Param::from_tensor(wavy([5]))) }
}

fn packed<B: Backend>() -> Nf4Linear<B> {
    Nf4Linear::quantize(&dense()).unwrap()
}

/// As if it had been trained.
fn moved<B: Backend>(mut layer: LoraLinear<B>) -> LoraLinear<B> {
    layer.b = Param::from_tensor(wavy(layer.b.dims()));
    layer
}

fn assert_close<A: Backend, B: Backend>(found: Tensor<A, 2>, expected: Tensor<B, 2>) {
    assert_eq!(found.dims(), expected.dims());
    let scale = to_floats(expected.clone().abs().max())[0];
    for (found, expected) in to_floats(found).into_iter().zip(to_floats(expected)) {
        assert!((found - expected).abs() <= 2e-6 * scale, "{found}, expected {expected}");
    }
}

/// `weight` is the base's, as `[inputs, outputs]`.
fn assert_follows_the_formula<B: AutodiffBackend>(layer: LoraLinear<B>, weight: Tensor<B, 2>, scale: f32) {
    let (layer, x) = (moved(layer), wavy::<B, 2>([4, 7]).require_grad());
    let (a, b) = (layer.a.val(), layer.b.val());
    let results = |y: Tensor<B, 2>| {
        let gradients = y.clone().square().sum().backward();
        [y.inner(), a.grad(&gradients).unwrap(), b.grad(&gradients).unwrap(), x.grad(&gradients).unwrap()]
    };
    let found = results(layer.forward(x.clone().reshape([2, 2, 7])).reshape([4, 5]));
    let merged = weight.detach() + b.clone().matmul(a.clone()).transpose() * scale;
    let expected = results(x.clone().matmul(merged) + wavy([1, 5]));
    assert_close(layer.valid().forward(x.clone().inner()), expected[0].clone());
    assert_close(layer.merge().forward(x.clone()), expected[0].clone());
    found.into_iter().zip(expected).for_each(|(found, expected)| assert_close(found, expected));
}

fn on_any_backend<B: Backend>() {
    let mut config = LoraConfig::new(4).with_alpha(3.0);
    let decoded = TensorData::new(packed::<B>().weight.matrix().dequantize(), [5, 7]);
    let decoded = Tensor::<Autodiff<B>, 2>::from_data(decoded, &Default::default()).transpose();
    assert_follows_the_formula(config.init::<Autodiff<B>>(dense()).unwrap(), wavy([7, 5]), 0.75);
    assert_follows_the_formula(config.init(packed()).unwrap(), decoded.clone(), 0.75);
    config.rank_stabilized = true;
    assert_follows_the_formula(config.init::<B>(packed()).unwrap().train(), decoded, 1.5);
}

#[test]
fn output_gradients_and_merge_follow_the_formula() {
    on_any_backend::<NdArray>();
    on_any_backend::<Cpu>();
    let part = Part::new(Weight::Dense(wavy([7, 5]).transpose()), Some(wavy([5])));
    let layer = LoraLinear::<Autodiff<Cpu>>::new(part, &LoraConfig::new(3), 0, &Default::default());
    assert_follows_the_formula(layer.unwrap(), wavy([7, 5]), 2.0);
}

#[test]
fn dropout_varies_in_training_and_is_off_outside_it() {
    let layer = moved(LoraConfig::new(3).with_dropout(0.5).init::<Tracked>(dense()).unwrap());
    assert_ne!(layer.forward(wavy([40, 7])).into_data(), layer.forward(wavy([40, 7])).into_data());
    assert_close(layer.valid().forward(wavy([4, 7])), layer.merge().forward(wavy([4, 7])));
}

#[test]
fn settings_for_a_whole_model_are_refused() {
    let (mut decomposed, mut patterned) = (LoraConfig::new(2), LoraConfig::new(2));
    (decomposed.decomposed, patterned.rank_patterns) = (true, vec![("up".into(), 4)]);
    for config in [decomposed, patterned, LoraConfig::new(0)] {
        assert!(matches!(config.init::<NdArray>(dense()), Err(Error::Setting { .. })), "{config:?}");
    }
}

#[derive(Module, Debug)]
#[allow(clippy::large_enum_variant)]
enum Either<B: Backend> {
    Plain(Linear<B>),
    Adapted(LoraLinear<B>),
}

#[derive(Module, Debug)]
struct Block<B: Backend> {
    up: Either<B>,
}

/// One layer's name is the end of the others'.
#[derive(Module, Debug)]
struct Own<B: Backend> {
    up: Either<B>,
    blocks: Vec<Block<B>>,
}

impl<B: Backend> Own<B> {
    /// A rank of 0 leaves a layer plain.
    fn new(ranks: [usize; 3], prepare: fn(LoraLinear<B>) -> LoraLinear<B>) -> Self {
        let [up, first, second] = ranks.map(|rank| match rank {
            0 => Either::Plain(dense()),
            _ => Either::Adapted(prepare(LoraConfig::new(rank).init(dense()).unwrap())),
        });
        Self { up, blocks: vec![Block { up: first }, Block { up: second }] }
    }

    fn outputs(&self) -> Tensor<B, 2> {
        let outputs = [&self.up, &self.blocks[0].up, &self.blocks[1].up].map(|layer| match layer {
            Either::Plain(layer) => layer.forward(wavy([4, 7])),
            Either::Adapted(layer) => layer.forward(wavy([4, 7])),
        });
        Tensor::cat(outputs.into(), 1)
    }
}

fn fresh<B: Backend>(ranks: [usize; 3]) -> Own<B> {
    Own::new(ranks, |layer| layer)
}

fn saved(ranks: [usize; 3]) -> (Own<NdArray>, tempfile::TempDir) {
    let (module, folder) = (Own::new(ranks, moved), tempfile::tempdir().unwrap());
    save_peft(&module, folder.path(), "base").unwrap();
    (module, folder)
}

fn settings(folder: &Path) -> Value {
    serde_json::from_slice(&std::fs::read(folder.join("adapter_config.json")).unwrap()).unwrap()
}

#[test]
fn an_optimiser_moves_the_factors_and_nothing_else() {
    let (_, folder) = saved([2, 3, 1]);
    let loaded = || load_peft(fresh::<NdArray>([2; 3]), &folder).unwrap().train();
    for module in [fresh::<Tracked>([2; 3]), fresh::<Tracked>([2; 3]).valid().train(), loaded()] {
        let before = module.outputs();
        let gradients = GradientsParams::from_grads(before.clone().sum().backward(), &module);
        assert_eq!(gradients.len(), 3 * 2);
        let module = SgdConfig::new().init().step(0.1, module, gradients);
        assert_ne!(module.outputs().into_data(), before.into_data());
        let Either::Adapted(layer) = module.up else { unreachable!() };
        assert_eq!(
            layer.base.forward(wavy([4, 7])).into_data(),
            dense::<Tracked>().forward(wavy([4, 7])).into_data()
        );
    }
}

#[test]
fn files_name_the_layers_by_their_fields() {
    let (module, folder) = saved([2, 0, 3]);
    let mut file = TensorFile::open(&folder.path().join("adapter_model.safetensors")).unwrap();
    let Either::Adapted(layer) = &module.blocks[1].up else { unreachable!() };
    assert_eq!(file.names().len(), 4);
    assert_eq!(file.read("base_model.model.blocks.1.up.lora_A.weight").unwrap(), layer.a.to_data());
    assert_eq!(file.read("base_model.model.blocks.1.up.lora_B.weight").unwrap(), layer.b.to_data());
    let found = ["r", "lora_alpha", "rank_pattern", "alpha_pattern", "target_modules", "task_type"]
        .map(|key| settings(folder.path())[key].clone());
    let pattern = r"^blocks\.1\.up";
    assert_eq!(json!(found), json!([2, 4, {pattern: 3}, {pattern: 6}, ["up", "blocks.1.up"], null]));
}

#[test]
fn loading_and_merging_give_the_saved_modules_outputs() {
    let (module, folder) = saved([2, 0, 3]);
    let other_alpha =
        |layer: LoraLinear<Cpu>| LoraLinear { alpha: layer.alpha.map(|alpha| alpha * 5.0), ..layer };
    assert_close(load_peft(Own::new([1, 0, 4], other_alpha), &folder).unwrap().outputs(), module.outputs());
    assert_close(merge_peft(fresh::<Tracked>([0; 3]), &folder).unwrap().outputs(), module.outputs());
    // Into the bases of new adapters, to go on from there.
    assert_close(merge_peft(fresh::<NdArray>([1; 3]), &folder).unwrap().outputs(), module.outputs());
}

#[test]
fn burns_own_records_hold_the_layer() {
    let (module, recorder) =
        (Own::<NdArray>::new([2, 0, 3], moved), BinBytesRecorder::<FullPrecisionSettings>::new());
    let bytes = recorder.record(module.clone().into_record(), ()).unwrap();
    let loaded = fresh::<NdArray>([2, 0, 3]).load_record(recorder.load(bytes, &Default::default()).unwrap());
    assert_eq!(loaded.outputs().into_data(), module.outputs().into_data());
}

#[test]
fn files_that_do_not_fit_the_module_are_refused() {
    let ((_, folder), empty) = (saved([2, 0, 3]), tempfile::tempdir().unwrap());
    let lone = LoraConfig::new(2).init::<NdArray>(dense()).unwrap();
    let load = |ranks, folder| load_peft(fresh::<NdArray>(ranks), folder).map(drop);
    for (result, message) in [
        (load([2; 3], &folder), "blocks.0.up.lora_A.weight` is missing"),
        (load([2, 0, 0], &folder), "blocks.1.up.lora_A.weight` fits no adapted layer"),
        (load([2; 3], &empty), "has no adapter_config.json"),
        (load([0; 3], &folder), "has no `LoraLinear`"),
        (save_peft(&lone, &empty, "base"), "has no `LoraLinear`"),
        (
            merge_peft(Block { up: Either::Plain(dense::<NdArray>()) }, &folder).map(drop),
            "fits no adapted layer",
        ),
        (save_peft(&fresh::<NdArray>([2; 3]), folder.path().join("adapter_config.json"), ""), "cannot make"),
    ] {
        let error = result.unwrap_err().to_string();
        assert!(error.contains(message), "{error}");
    }
}

#[test]
fn dora_merges_but_does_not_load_into_layers() {
    let (mut config, folder) = (LoraConfig::new(2), tempfile::tempdir().unwrap());
    config.decomposed = true;
    // Its magnitudes are those of twice the weight, so merging doubles the weight.
    let (layers, weights) =
        ([LinearShape::new("up", [5, 7])], [Weight::Dense(wavy([7, 5]).transpose() * 2.0)]);
    let device = Default::default();
    assert!(matches!(
        Adapter::<Cpu>::over(config.clone(), &layers, &[], 0, &device),
        Err(Error::NeedsWeights)
    ));
    Adapter::<Cpu>::over(config, &layers, &weights, 0, &device).unwrap().save(folder.path(), "base").unwrap();

    let Either::Plain(merged) = merge_peft(fresh::<NdArray>([0; 3]), &folder).unwrap().up else {
        unreachable!()
    };
    assert_close(merged.weight.val(), wavy::<Cpu, 2>([7, 5]) * 2.0);
    assert!(matches!(
        load_peft(fresh::<NdArray>([2, 0, 0]), &folder),
        Err(Error::Setting { setting: "DoRA", .. })
    ));
}
