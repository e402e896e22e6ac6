//! A weight on a device as the operand of a product.

use burn::tensor::{DType, Tensor};
use burn_cubecl::CubeRuntime;
use kernels::PackedWeight;
use kernels::cube::Gpu;
use kernels::cube::matrix::Matrix;
use kernels::cube::switches::enabled;

use super::weight::DeviceWeight;
use super::{decode, matvec};

impl<R: CubeRuntime> PackedWeight<Gpu<R>> for DeviceWeight<R> {
    fn dims(&self) -> [usize; 2] {
        self.dims
    }

    fn decode(&self, dtype: DType) -> Tensor<Gpu<R>, 2> {
        let target = self.codes.empty(self.dims, dtype);
        decode::decode(self, &target, 0);
        target.into_tensor()
    }

    fn decode_into(&self, target: &mut Tensor<Gpu<R>, 2>, first_row: usize) {
        decode::decode(self, &Matrix::new(target.clone()), first_row);
    }

    #[cfg(feature = "cuda")]
    fn nf4_buffers(&self) -> Option<kernels::cube::cuda::Nf4Buffers<'_>> {
        DeviceWeight::nf4_buffers(self)
    }

    fn multiply_few(
        &self,
        x: &Tensor<Gpu<R>, 2>,
        output: &mut Tensor<Gpu<R>, 2>,
        first_column: usize,
    ) -> bool {
        let few = x.dims()[0] <= matvec::MOST_TOKENS && enabled("nf4_matvec");
        if few {
            matvec::multiply(self, &Matrix::new(x.clone()), &Matrix::new(output.clone()), first_column);
        }
        few
    }
}
