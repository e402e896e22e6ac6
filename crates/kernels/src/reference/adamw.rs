use burn::tensor::Tensor;
use burn::tensor::backend::Backend;

use crate::tensors::update;
use crate::{AdamW, Moments};

/// See [`Kernels::sum_of_squares`](crate::Kernels::sum_of_squares).
pub fn sum_of_squares<B: Backend>(values: &Tensor<B, 1>) -> Tensor<B, 1> {
    values.clone().square().sum()
}

/// See [`Kernels::adamw`](crate::Kernels::adamw).
pub fn adamw<B: Backend>(
    parameters: &mut Tensor<B, 1>,
    gradients: &mut Tensor<B, 1>,
    moments: &mut Moments<B>,
    settings: &AdamW,
) {
    let AdamW { learning_rate, betas: [beta1, beta2], epsilon, weight_decay, gradient_scale, .. } = *settings;
    let [correction1, correction2] = settings.bias_corrections();
    let zeros = gradients.zeros_like();
    let gradient = std::mem::replace(gradients, zeros) * gradient_scale;
    update(&mut moments.first, |first| first * beta1 + gradient.clone() * (1.0 - beta1));
    update(&mut moments.second, |second| second * beta2 + gradient.square() * (1.0 - beta2));
    let direction = moments.first.clone() / (moments.second.clone().sqrt() / correction2.sqrt() + epsilon);
    update(parameters, |parameters| {
        parameters * (1.0 - learning_rate * weight_decay) - direction * (learning_rate / correction1)
    });
}
