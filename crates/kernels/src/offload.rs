//! A matrix that waits in host memory while the device has no room for it.

use burn::tensor::backend::Backend;
use burn::tensor::{Tensor, TensorData};

/// On CUDA both copies go through page-locked memory, beside the kernels. Elsewhere each waits for the device.
#[derive(Debug)]
pub struct Offloaded<B: Backend>(Place<B>);

#[derive(Debug)]
enum Place<B: Backend> {
    Plain(TensorData, B::Device),
    #[cfg(feature = "cuda")]
    Pinned(Box<crate::cube::cuda::Offloaded>),
}

impl<B: Backend> Offloaded<B> {
    /// Starts to move `matrix` to the host.
    pub fn new(matrix: Tensor<B, 2>) -> Self {
        #[cfg(feature = "cuda")]
        if let Some(matrix) = (&matrix as &dyn std::any::Any).downcast_ref()
            && let Some(pinned) = crate::cube::cuda::Offloaded::new(matrix)
        {
            return Self(Place::Pinned(Box::new(pinned)));
        }
        let device = matrix.device();
        Self(Place::Plain(matrix.into_data(), device))
    }

    /// Lets go of the device's copy. Work that is queued after this waits until the host has its own.
    pub fn release(&mut self) {
        #[cfg(feature = "cuda")]
        if let Place::Pinned(pinned) = &mut self.0 {
            pinned.release();
        }
    }

    /// Starts to move it back.
    pub fn prefetch(&mut self) {
        #[cfg(feature = "cuda")]
        if let Place::Pinned(pinned) = &mut self.0 {
            pinned.prefetch();
        }
    }

    /// The matrix on its device again.
    pub fn into_tensor(self) -> Tensor<B, 2> {
        match self.0 {
            Place::Plain(data, device) => {
                let dtype = data.dtype;
                Tensor::from_data(data, (&device, dtype))
            }
            #[cfg(feature = "cuda")]
            Place::Pinned(pinned) => {
                let matrix: Box<dyn std::any::Any> = Box::new(pinned.into_tensor());
                *matrix.downcast().expect("it came from this backend")
            }
        }
    }
}
