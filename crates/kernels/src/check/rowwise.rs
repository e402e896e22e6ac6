//! The activation and the log-probabilities, which several kinds of case share.

use super::inputs::{Inputs, Results};
use crate::{Activation, Kernels, Softening, Weight, indices, reference, to_floats};

pub(super) fn glu<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    [tokens, width]: [usize; 2],
    activation: Activation,
) -> Results {
    let (gate_up, dy) = (inputs.matrix([tokens, 2 * width], 6.0), inputs.matrix([tokens, width], 1.0));
    let output = call!(glu(gate_up.clone(), activation));
    let dx = call!(glu_backward(gate_up, activation, dy));
    vec![("glu", to_floats(output)), ("glu_backward", to_floats(dx))]
}

pub(super) fn log_probs<B: Kernels, const REFERENCE: bool>(
    inputs: &mut Inputs<B, REFERENCE>,
    shape: [usize; 2],
    vocabulary: usize,
    softening: Softening,
) -> Results {
    let hidden = inputs.matrix(shape, 8.0 / (shape[1] as f32).sqrt());
    let head = Weight::Dense(inputs.matrix([vocabulary, shape[1]], 1.0));
    let mut targets: Vec<u32> = (0..shape[0]).map(|_| (inputs.next() % vocabulary as u64) as u32).collect();
    targets[0] = vocabulary as u32 - 1;
    let run = |wants_gradient| {
        let found = call!(log_probs(
            hidden.clone(),
            &head,
            indices(&targets, &inputs.device),
            softening,
            wants_gradient
        ));
        [
            ("log_probs", to_floats(found.values)),
            ("log_probs", to_floats(found.best)),
            ("log_probs", found.d_hidden.map(to_floats).unwrap_or_default()),
        ]
    };
    [false, true].into_iter().flat_map(run).collect()
}
