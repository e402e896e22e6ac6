//! The seam through which every large product goes: to cuBLASLt where there is one, and otherwise to burn.

use burn::tensor::DType;
use burn_cubecl::CubeRuntime;
use burn_cubecl::kernel::matmul::{MatmulStrategy, matmul};
use burn_cubecl::tensor::CubeTensor;
use cubecl::features::Plane;
use cubek::matmul::definition::{MatmulElems, MatmulGlobalElems, MatmulSetupError};
use cubek::matmul::launch::{Strategy, launch_ref};
use cubek::std::InputBinding;

use super::copy::{Bias, add_up};
use super::matrix::{Matrix, bucket, note_operand};
use super::switches::{AUTOTUNE, CMMA, enabled};
use super::{pool, timed};

/// Tuning compiles some twenty kernels, which a weight with fewer elements never repays.
const SMALLEST_TUNED: usize = 1 << 18;

const HAS_PRODUCT: &str = "the device has a matrix product";

/// Fills a matrix of the output's shape.
pub(super) type Term<'a, R> = &'a dyn Fn(&Matrix<R>);

/// What joins a product's f32 sum before that is rounded. Added afterwards, a small term would vanish.
pub(super) struct Addends<'a, R: CubeRuntime> {
    pub biases: Vec<Bias<R>>,
    pub adapters: Option<Term<'a, R>>,
}

impl<R: CubeRuntime> Addends<'_, R> {
    pub fn none() -> Self {
        Self { biases: Vec::new(), adapters: None }
    }

    /// Has `multiply` fill a matrix, which is `output` itself if there is nothing to add, and f32 otherwise. Finishes
    /// `output` if it does.
    pub fn after(&self, output: &Matrix<R>, multiply: impl FnOnce(&Matrix<R>) -> bool) -> bool {
        if self.biases.is_empty() && self.adapters.is_none() {
            return multiply(output);
        }
        let sums = output.empty_bucket([output.rows(), output.columns()], DType::F32);
        let is_done = multiply(&sums);
        if is_done {
            self.adapters.inspect(|write| write(output));
            add_up(Some(&sums), &self.biases, self.adapters.is_some(), output);
        }
        is_done
    }
}

/// `output = x·weightᵀ + addends`.
pub(super) fn forward<R: CubeRuntime>(
    x: &Matrix<R>,
    weight: &Matrix<R>,
    addends: &Addends<R>,
    output: &Matrix<R>,
) {
    multiply([x, weight, output], true, addends);
}

/// `output = x·weight + addends`.
pub(super) fn backward<R: CubeRuntime>(
    x: &Matrix<R>,
    weight: &Matrix<R>,
    addends: &Addends<R>,
    output: &Matrix<R>,
) {
    multiply([x, weight, output], false, addends);
}

/// Both with their rows rounded up, if they have the room. Spare rows hold anything, and only ever reach spare rows.
fn padded<R: CubeRuntime>(x: &Matrix<R>, output: &Matrix<R>) -> (Matrix<R>, Matrix<R>) {
    let rows = bucket(x.rows());
    x.with_rows(rows).zip(output.with_rows(rows)).unwrap_or_else(|| (x.clone(), output.clone()))
}

fn multiply<R: CubeRuntime>([x, weight, output]: [&Matrix<R>; 3], transposes: bool, addends: &Addends<R>) {
    let _span = timed!(x.client(), "matmul");
    let mut rhs = weight.0.clone();
    if transposes {
        rhs.meta.swap(0, 1);
    }
    let [depth, columns] = rhs.meta.shape().dims();
    assert_eq!(
        (x.columns(), x.dtype(), output.rows(), output.columns()),
        (depth, rhs.dtype, x.rows(), columns)
    );
    note_operand(x.values() + weight.values(), x.dtype());
    note_operand(output.values(), output.dtype());
    #[cfg(feature = "cuda")]
    if by_cublas([x, weight, output], transposes, addends).is_some() {
        return;
    }
    addends.after(output, |sums| {
        let (Matrix(lhs), Matrix(sums)) = padded(x, sums);
        by_burn(lhs, rhs, sums);
        true
    });
}

/// The adapters' term is written first, and the library adds the product and the bias to it.
#[cfg(feature = "cuda")]
fn by_cublas<R: CubeRuntime>(
    [x, weight, output]: [&Matrix<R>; 3],
    transposes: bool,
    addends: &Addends<R>,
) -> Option<()> {
    use super::cuda::blas;

    let (stream, (lhs, sums)) = (blas::stream(x)?, padded(x, output));
    let bias = (!addends.biases.is_empty()).then(|| output.empty([1, output.columns()], output.dtype()));
    bias.iter().for_each(|row| add_up(None, &addends.biases, false, row));
    let form = [transposes, addends.adapters.is_some()];
    let multiplier = blas::multiplier(&stream, [&lhs, weight, &sums], bias.as_ref(), x.rows(), form)?;
    addends.adapters.inspect(|write| write(output));
    multiplier.run();
    Some(())
}

fn by_burn<R: CubeRuntime>(lhs: CubeTensor<R>, rhs: CubeTensor<R>, output: CubeTensor<R>) {
    let tensor_cores = enabled(CMMA) && lhs.client.features().plane.contains(Plane::Ops);
    // Tensor cores would round f32 to TF32, and f32 is asked for to get exact results.
    if lhs.dtype == DType::F32 || !tensor_cores {
        return without_tensor_cores(lhs, rhs, output).expect(HAS_PRODUCT);
    }
    let [depth, columns] = rhs.meta.shape().dims();
    let shape = [lhs.meta.shape()[0], depth, columns, rhs.meta.strides()[0]];
    let launch = |strategy| {
        matmul(lhs, rhs, Some(output.clone()), strategy, output.dtype).expect(HAS_PRODUCT);
    };
    if enabled(AUTOTUNE) && depth * columns >= SMALLEST_TUNED {
        pool::tuning(&output, shape, || launch(MatmulStrategy::Autotune));
    } else {
        launch(MatmulStrategy::Cube);
    }
}

fn without_tensor_cores<R: CubeRuntime>(
    lhs: CubeTensor<R>,
    rhs: CubeTensor<R>,
    output: CubeTensor<R>,
) -> Result<(), MatmulSetupError> {
    let (client, input) = (lhs.client.clone(), lhs.dtype.into());
    let mut types =
        MatmulElems::from_globals(&MatmulGlobalElems { lhs: input, rhs: input, out: output.dtype.into() });
    let [lhs, rhs] = [lhs, rhs].map(|tensor| InputBinding::new(tensor.binding(), input));
    launch_ref(&Strategy::SimpleUnit(Default::default()), &client, lhs, rhs, output.binding(), &mut types)
}
