//! Vulkan and Metal, through wgpu.

use cubecl::future::block_on;
use cubecl::wgpu::{AutoGraphicsApi, GraphicsApi};
use wgpu::{AdapterInfo, Instance, InstanceDescriptor, PowerPreference, RequestAdapterOptions};

use super::finding::Finding;
use super::gpu::{Api, Gpu};

const NO_ADAPTER: &str =
    "there is no Vulkan or Metal device (install your card's Vulkan driver and `libvulkan`)";

fn instance() -> Instance {
    let backends = AutoGraphicsApi::backend().into();
    Instance::new(InstanceDescriptor { backends, ..InstanceDescriptor::new_without_display_handle() })
}

fn describe(info: &AdapterInfo) -> String {
    format!("{}, {} driver {} {}", info.name, info.backend, info.driver, info.driver_info)
}

/// Starts the fastest adapter, which is also the one that cubecl picks.
pub(super) fn open() -> Result<(Gpu, String), String> {
    let wanted =
        RequestAdapterOptions { power_preference: PowerPreference::HighPerformance, ..Default::default() };
    let adapter = block_on(instance().request_adapter(&wanted)).map_err(|_| NO_ADAPTER)?;
    let identity = describe(&adapter.get_info());
    Ok((Gpu::start(Api::Wgpu, &identity, None, true)?, format!("wgpu ({identity})")))
}

pub(super) fn findings() -> Vec<Finding> {
    let adapters = block_on(instance().enumerate_adapters(AutoGraphicsApi::backend().into()));
    if adapters.is_empty() {
        return vec![Finding::new("wgpu", Err(NO_ADAPTER.into()))];
    }
    adapters.iter().map(|adapter| Finding::new("wgpu", Ok(describe(&adapter.get_info())))).collect()
}
