//! A few rows times a packed weight, for generation. Weights are expanded only in registers.

use burn_cubecl::CubeRuntime;
use cubecl::prelude::*;
use kernels::cube::grid::{lanes, lanes_sum, units, widen};
use kernels::cube::matrix::{Matrix, Rows};

use super::weight::{DeviceWeight, Four, GROUP, Packed, WORD, expand};

/// With more tokens, arithmetic takes longer than decoding the weight for the tensor cores.
pub(super) const MOST_TOKENS: usize = 8;

/// The weight's rows that share each load of the input.
const OUTPUTS: usize = 2;

/// Each run of `lanes` units takes [`OUTPUTS`] rows of the weight. `slots` is at least `tokens`.
#[cube(launch_unchecked)]
fn nf4_matvec_kernel<E: Float, O: Float, N: Size>(
    packed: &Packed,
    x: &Rows<Vector<E, N>>,
    output: &mut Rows<O>,
    first_column: usize,
    outputs: usize,
    groups: usize,
    tokens: usize,
    #[comptime] slots: usize,
    #[comptime] lanes: usize,
    #[define(E, O)] _dtypes: [StorageType; 2],
) {
    let levels = packed.levels();
    sync_cube();
    let size = N::value();
    let parts = comptime!(WORD / size);
    let first = ABSOLUTE_POS / lanes * OUTPUTS;
    let mut sums = Array::<f32>::new(comptime!(slots * OUTPUTS));
    #[unroll]
    for index in 0..comptime!(slots * OUTPUTS) {
        sums[index] = 0f32;
    }
    for group in range_stepped(ABSOLUTE_POS % lanes, groups, lanes) {
        let mut codes = Array::<Vector<u32, Four>>::new(OUTPUTS);
        let mut scales = Array::<f32>::new(OUTPUTS);
        #[unroll]
        for row in 0..OUTPUTS {
            // Rows past the end repeat the last, because every unit must join the shuffles.
            let place = min(first + row, outputs - 1) * groups + group;
            codes[row] = packed.groups[place];
            scales[row] = packed.scale(place);
        }
        // A word at a time: unrolled further, the loads of eight tokens outgrow the registers.
        for word in 0..comptime!(GROUP / WORD) {
            #[unroll]
            for row in 0..OUTPUTS {
                let four = codes[row];
                let code = select(
                    word < 2,
                    select(word == 0, four[0usize], four[1usize]),
                    select(word == 2, four[2usize], four[3usize]),
                );
                #[unroll]
                for part in 0..parts {
                    let weights = expand::<N>(&levels, code, part) * Vector::new(scales[row]);
                    let column = group * comptime!(GROUP / size) + word * parts + part;
                    #[unroll]
                    for slot in 0..slots {
                        let inputs = widen(x.get(min(slot, tokens - 1), column));
                        #[unroll]
                        for index in 0..size {
                            sums[slot * OUTPUTS + row] += weights[index] * inputs[index];
                        }
                    }
                }
            }
        }
    }
    #[unroll]
    for index in 0..comptime!(slots * OUTPUTS) {
        let sum = lanes_sum(sums[index], lanes);
        let row = first + index % OUTPUTS;
        if ABSOLUTE_POS.is_multiple_of(lanes) && row < outputs && index / OUTPUTS < tokens {
            output.set(index / OUTPUTS, first_column + row, O::cast_from(sum));
        }
    }
}

/// Writes `x·weightᵀ` into `output`, from `first_column` on.
pub(super) fn multiply<R: CubeRuntime>(
    weight: &DeviceWeight<R>,
    x: &Matrix<R>,
    output: &Matrix<R>,
    first_column: usize,
) {
    let ([outputs, inputs], tokens) = (weight.dims, x.rows());
    assert_eq!((x.columns(), output.rows()), (inputs, tokens), "a product's operands");
    assert!(first_column + outputs <= output.columns() && tokens > 0, "the output is too small");
    let (vector, lanes) = (Matrix::vector_size(&[x], &[]), lanes(x.client()));
    let (count, dim) = units(outputs.div_ceil(OUTPUTS) * lanes);
    // SAFETY: the shapes were just checked, and the kernel clamps rows and tokens to them.
    unsafe {
        nf4_matvec_kernel::launch_unchecked(
            x.client(),
            count,
            dim,
            vector,
            weight.argument(),
            x.argument(vector),
            output.argument_using(1, tokens * outputs),
            first_column,
            outputs,
            inputs / GROUP,
            tokens,
            tokens.next_power_of_two(),
            lanes,
            [x.dtype().into(), output.dtype().into()],
        );
    }
}
