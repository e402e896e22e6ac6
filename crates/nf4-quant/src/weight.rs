//! An NF4 matrix as a field of a burn module.

use std::any::{Any, TypeId};
use std::sync::Arc;

use burn::backend::Autodiff;
use burn::module::{
    AutodiffModule, Content, Devices, Module, ModuleDisplay, ModuleDisplayDefault, ModuleMapper,
    ModuleVisitor,
};
use burn::record::{PrecisionSettings, Record};
use burn::tensor::backend::{AutodiffBackend, Backend};
use kernels::{Cpu, FrozenLinear, Kernels, Weight};

use crate::Nf4Matrix;
use crate::reference::ReferenceWeight;

/// The weight of an [`Nf4Linear`](crate::Nf4Linear). burn's records hold it packed, whatever their precision.
/// Visitors and optimisers do not see it.
#[derive(Debug, Clone)]
pub struct Nf4Weight<B: Backend> {
    /// Stays in host memory, for records and for moves to other devices.
    matrix: Arc<Nf4Matrix>,
    product: FrozenLinear<B>,
}

/// The product through `K`'s kernels, if `B` is `K` or tracks it.
fn with_kernels<K: Kernels, B: Backend>(
    device: &B::Device,
    weight: impl FnOnce(&K::Device) -> Weight<K>,
) -> Option<FrozenLinear<B>> {
    // Known while compiling, so that a user of one backend does not wait for another's kernels to be built.
    if const { size_of::<B::IntTensorPrimitive>() != size_of::<K::IntTensorPrimitive>() } {
        return None;
    }
    let device: &K::Device = (device as &dyn Any).downcast_ref()?;
    let product: Box<dyn Any> = if TypeId::of::<B>() == TypeId::of::<K>() {
        Box::new(FrozenLinear::<K>::new(weight(device), device))
    } else if TypeId::of::<B>() == TypeId::of::<Autodiff<K>>() {
        Box::new(FrozenLinear::<Autodiff<K>>::new(weight(device), device))
    } else {
        return None;
    };
    product.downcast().ok().map(|product| *product)
}

#[cfg(any(feature = "cuda", feature = "wgpu"))]
fn on_gpu<K: crate::Nf4Backend, B: Backend>(
    matrix: &Nf4Matrix,
    device: &B::Device,
) -> Option<FrozenLinear<B>> {
    with_kernels::<K, B>(device, |device| K::nf4_weight(matrix.clone(), device))
}

impl<B: Backend> Nf4Weight<B> {
    pub(crate) fn new(matrix: Arc<Nf4Matrix>, device: &B::Device) -> Self {
        let fast = with_kernels::<Cpu, B>(device, |_| Weight::Packed(matrix.clone()));
        #[cfg(feature = "cuda")]
        let fast = fast.or_else(|| on_gpu::<kernels::Cuda, B>(&matrix, device));
        #[cfg(feature = "wgpu")]
        let fast = fast.or_else(|| on_gpu::<kernels::Wgpu, B>(&matrix, device));
        let reference = || Weight::Packed(Arc::new(ReferenceWeight::new(&matrix, device)));
        Self { product: fast.unwrap_or_else(|| FrozenLinear::reference(reference(), device)), matrix }
    }

    /// The packed matrix, in host memory.
    pub fn matrix(&self) -> &Nf4Matrix {
        &self.matrix
    }

    /// The same on the device.
    pub fn product(&self) -> &FrozenLinear<B> {
        &self.product
    }
}

impl<B: Backend> Record<B> for Nf4Matrix {
    type Item<S: PrecisionSettings> = Self;

    fn into_item<S: PrecisionSettings>(self) -> Self {
        self
    }

    fn from_item<S: PrecisionSettings>(item: Self, _: &B::Device) -> Self {
        item
    }
}

impl<B: Backend> Module<B> for Nf4Weight<B> {
    type Record = Nf4Matrix;

    fn collect_devices(&self, devices: Devices<B>) -> Devices<B> {
        self.product.collect_devices(devices)
    }

    fn fork(self, device: &B::Device) -> Self {
        self.to_device(device)
    }

    fn to_device(self, device: &B::Device) -> Self {
        if self.product.device() == device { self } else { Self::new(self.matrix, device) }
    }

    fn num_params(&self) -> usize {
        self.matrix.count()
    }

    fn visit<V: ModuleVisitor<B>>(&self, _: &mut V) {}

    fn map<M: ModuleMapper<B>>(self, _: &mut M) -> Self {
        self
    }

    fn load_record(self, record: Nf4Matrix) -> Self {
        // A checkpoint of a run holds the weight that is already here.
        if *self.matrix == record { self } else { Self::new(record.into(), self.product.device()) }
    }

    fn into_record(self) -> Nf4Matrix {
        Arc::unwrap_or_clone(self.matrix)
    }
}

impl<B: AutodiffBackend> AutodiffModule<B> for Nf4Weight<B> {
    type InnerModule = Nf4Weight<B::InnerBackend>;

    fn valid(&self) -> Self::InnerModule {
        match self.product.inner() {
            Some(product) => Nf4Weight { matrix: self.matrix.clone(), product },
            None => Nf4Weight::new(self.matrix.clone(), self.product.device()),
        }
    }

    fn from_inner(weight: Self::InnerModule) -> Self {
        Self { matrix: weight.matrix, product: FrozenLinear::from_inner(weight.product) }
    }
}

impl<B: Backend> ModuleDisplayDefault for Nf4Weight<B> {
    fn content(&self, content: Content) -> Option<Content> {
        content.add_formatted(&format!("Nf4Weight {{shape: {:?}}}", self.matrix.dims())).optional()
    }
}

impl<B: Backend> ModuleDisplay for Nf4Weight<B> {}
