//! The layer inside a module of a user's own, against the formula in plain burn operations.

use burn::backend::Autodiff;
use burn::module::{AutodiffModule, Module, Param};
use burn::tensor::backend::Backend;
use burn::tensor::{Int, Tensor, Tolerance};
use kernels::{Cpu, Part, Weight};
use lora::{LoraConfig, LoraLinear};

type Tracked = Autodiff<Cpu>;

#[derive(Module, Debug)]
struct Own<B: Backend> {
    layer: LoraLinear<B>,
}

fn wavy<B: Backend>(shape: [usize; 2]) -> Tensor<B, 2> {
    Tensor::<B, 1, Int>::arange(0..(shape[0] * shape[1]) as i64, &Default::default())
        .float()
        .sin()
        .reshape(shape)
}

fn own(config: &LoraConfig) -> Own<Tracked> {
    let mut layer =
        LoraLinear::new(Part::new(Weight::Dense(wavy([5, 7])), None), config, 0, &Default::default())
            .unwrap();
    layer.b = Param::from_tensor(wavy([5, 3]));
    Own { layer }
}

#[test]
fn output_and_gradients_follow_the_formula() {
    let module = own(&LoraConfig::new(3).with_alpha(1.5));
    assert_eq!(module.num_params(), 3 * (5 + 7));
    let (a, b, x) = (module.layer.a.val(), module.layer.b.val(), wavy::<Tracked>([4, 7]).require_grad());
    let results = |y: Tensor<Tracked, 2>| {
        let gradients = y.clone().square().sum().backward();
        [y.inner(), a.grad(&gradients).unwrap(), b.grad(&gradients).unwrap(), x.grad(&gradients).unwrap()]
    };
    let found = results(module.layer.forward(x.clone()));
    let expected = results(x.clone().matmul((wavy([5, 7]) + b.clone().matmul(a.clone()) * 0.5).transpose()));
    for (found, expected) in found.into_iter().zip(expected) {
        found.into_data().assert_approx_eq::<f32>(&expected.into_data(), Tolerance::rel_abs(1e-5, 1e-5));
    }
}

#[test]
fn dropout_varies_in_training_and_is_off_outside_it() {
    let (module, plain) = (own(&LoraConfig::new(3).with_dropout(0.5)), own(&LoraConfig::new(3)));
    assert_ne!(
        module.layer.forward(wavy([4, 7])).into_data(),
        module.layer.forward(wavy([4, 7])).into_data()
    );
    assert_eq!(
        module.valid().layer.forward(wavy([4, 7])).into_data(),
        plain.layer.forward(wavy([4, 7])).into_data()
    );
}
