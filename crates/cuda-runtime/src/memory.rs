//! The card's memory, under cubecl's accounts of which buffers are held.

use std::collections::HashMap;
use std::sync::Arc;

use cubecl::ir::MemoryDeviceProperties;
use cubecl::server::{Binding, IoError};
use cubecl::{MemoryAllocationMode, MemoryConfiguration, MemoryUsage};
use cubecl_common::backtrace::BackTrace;
use cubecl_runtime::logging::ServerLogger;
use cubecl_runtime::memory_management::{
    ManagedMemoryBinding, ManagedMemoryHandle, MemoryManagement, MemoryManagementOptions, MemoryPoolOptions,
    PoolType,
};
use cubecl_runtime::storage::{ComputeStorage, StorageHandle, StorageId, StorageUtilization};
use cudarc::driver::sys;

use crate::driver::{Address, RawStream, Result, check};

/// Of every buffer. cuBLASLt's fastest algorithms ask for no more.
pub(crate) const ALIGNMENT: usize = 256;

/// Buffers up to this size share pages. Each larger one is an allocation of its own.
const LARGEST_SHARED: u64 = 256 << 10;
const PAGE: u64 = 2 << 20;

/// `bytes` rounded up by at most an eighth, so that buffers of changing sizes can be reused.
pub(crate) fn size_class(bytes: u64) -> u64 {
    bytes.next_multiple_of(1 << bytes.max(8).ilog2().saturating_sub(3))
}

pub(crate) fn is_contiguous(shape: &[usize], strides: &[usize]) -> bool {
    let step = |run, (size, stride): (&usize, &usize)| (*size == 1 || *stride == run).then_some(run * size);
    shape.iter().zip(strides).rev().try_fold(1, step).is_some() || shape.contains(&0)
}

/// The driver's allocations.
#[derive(Debug)]
pub struct Allocations {
    /// Where the card can allocate in a stream's order.
    ordered: Option<RawStream>,
    addresses: HashMap<StorageId, Address>,
    /// Given up, but perhaps still used by work that has not reached the driver.
    dropped: Vec<Address>,
}

impl ComputeStorage for Allocations {
    type Resource = Address;

    fn alignment(&self) -> usize {
        ALIGNMENT
    }

    fn get(&mut self, handle: &StorageHandle) -> Address {
        self.addresses[&handle.id] + handle.offset()
    }

    fn alloc(&mut self, size: u64) -> std::result::Result<StorageHandle, IoError> {
        let (mut address, bytes) = (0, size.max(1) as usize);
        // SAFETY: the pointer is to a live integer.
        let status = unsafe {
            match self.ordered {
                Some(stream) => sys::cuMemAllocAsync(&raw mut address, bytes, stream.0),
                None => sys::cuMemAlloc_v2(&raw mut address, bytes),
            }
        };
        let backtrace = BackTrace::default();
        if status == sys::CUresult::CUDA_ERROR_OUT_OF_MEMORY {
            return Err(IoError::BufferTooBig { size, backtrace });
        }
        check(status, "allocating").map_err(|description| IoError::Unknown { description, backtrace })?;
        let id = StorageId::new();
        self.addresses.insert(id, address);
        Ok(StorageHandle::new(id, StorageUtilization { offset: 0, size }))
    }

    fn dealloc(&mut self, id: StorageId) {
        self.dropped.extend(self.addresses.remove(&id));
    }

    fn flush(&mut self) {}
}

#[derive(Debug)]
pub(crate) struct Memory {
    accounts: MemoryManagement<Allocations>,
    /// Whether large buffers get exactly their size, in place of its class.
    is_exact: bool,
    /// While launches are recorded, every buffer whose address they get.
    pub touched: Option<Vec<ManagedMemoryBinding>>,
}

impl Memory {
    pub fn new(
        ordered: Option<RawStream>,
        properties: &MemoryDeviceProperties,
        logger: Arc<ServerLogger>,
    ) -> Self {
        let kinds = [
            PoolType::ExclusivePages { max_alloc_size: 0 },
            PoolType::SlicedPages { page_size: PAGE, max_slice_size: LARGEST_SHARED },
        ];
        let pool_options =
            kinds.map(|pool_type| MemoryPoolOptions { pool_type, dealloc_period: None }).into();
        let accounts = MemoryManagement::from_configuration(
            Allocations { ordered, addresses: HashMap::new(), dropped: Vec::new() },
            properties,
            MemoryConfiguration::Custom { pool_options },
            logger,
            MemoryManagementOptions::new("card"),
        );
        Self { accounts, is_exact: false, touched: None }
    }

    pub fn set_mode(&mut self, mode: MemoryAllocationMode) {
        self.is_exact = matches!(mode, MemoryAllocationMode::Persistent);
    }

    /// A buffer of at least `bytes`, which is idle again when the handle and its clones are dropped.
    pub fn reserve(&mut self, bytes: u64) -> std::result::Result<ManagedMemoryHandle, IoError> {
        let (mode, bytes) = match bytes {
            // Lasting buffers in shared pages would each lengthen the search for a passing one.
            1.. if self.is_exact => (MemoryAllocationMode::Persistent, bytes),
            ..=LARGEST_SHARED => (MemoryAllocationMode::Auto, bytes),
            _ => (MemoryAllocationMode::Persistent, size_class(bytes)),
        };
        self.accounts.mode(mode);
        self.accounts.reserve(bytes)
    }

    pub fn bind(&mut self, reserved: ManagedMemoryHandle, handle: ManagedMemoryHandle) -> Result {
        self.accounts.bind(reserved, handle, 0).map_err(|error| error.to_string())
    }

    fn locate(&mut self, buffer: ManagedMemoryBinding, offset: Option<u64>) -> Result<Address> {
        self.touched.iter_mut().for_each(|touched| touched.push(buffer.clone()));
        self.accounts
            .get_resource(buffer, offset, None)
            .map_err(|_| "a buffer was lost to an earlier failure".into())
    }

    pub fn address(&mut self, binding: Binding) -> Result<Address> {
        self.locate(binding.memory, binding.offset_start)
    }

    /// The address of a buffer that [`reserve`](Self::reserve) gave.
    pub fn start(&mut self, reserved: ManagedMemoryHandle) -> Result<Address> {
        self.locate(reserved.binding(), None)
    }

    pub fn usage(&self) -> MemoryUsage {
        self.accounts.memory_usage()
    }

    /// Gives up the idle buffers, and returns whether there were any. [`free`](Self::free) must follow.
    pub fn drop_idle(&mut self) -> bool {
        self.accounts.cleanup(true);
        !self.accounts.storage().dropped.is_empty()
    }

    /// # Safety
    /// All work that uses the dropped buffers must have reached `stream`.
    pub unsafe fn free(&mut self, stream: RawStream) -> Result {
        let Allocations { ordered, dropped, .. } = self.accounts.storage();
        if ordered.is_none() {
            stream.finish()?;
        }
        dropped.drain(..).try_for_each(|address| {
            // SAFETY: the free comes after every use, in the stream's order or by the wait above.
            let status = unsafe {
                if ordered.is_some() {
                    sys::cuMemFreeAsync(address, stream.0)
                } else {
                    sys::cuMemFree_v2(address)
                }
            };
            check(status, "freeing")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_class_holds_its_size_and_wastes_at_most_an_eighth() {
        for bytes in (0..40).flat_map(|power| [(1u64 << power) - 1, 1 << power, (1 << power) + 1, 3 << power])
        {
            let class = size_class(bytes);
            assert!(class >= bytes && class - bytes <= bytes / 8 && size_class(class) == class, "{bytes}");
        }
    }

    #[test]
    fn only_rows_that_follow_one_another_are_contiguous() {
        assert!(is_contiguous(&[3, 4], &[4, 1]) && is_contiguous(&[1, 4], &[9, 1]));
        assert!(!is_contiguous(&[3, 4], &[8, 1]) && !is_contiguous(&[3, 4], &[1, 3]));
    }
}
