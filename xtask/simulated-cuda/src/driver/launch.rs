//! Loading modules, and launching their kernels.

use std::ffi::{CStr, c_char};
use std::hash::{DefaultHasher, Hash, Hasher};
use std::slice;
use std::sync::Arc;

use super::device::DEFAULT_SHARED_BYTES;
use super::status::{
    INVALID_HANDLE, INVALID_PTX, NO_BINARY_FOR_GPU, NOT_FOUND, Out, UNSUPPORTED_PTX_VERSION, call,
    call_in_context, call_while_capturing, require,
};
use crate::Fault;
use crate::card::{Card, Function, Module, Task};
use crate::global::Global;
use crate::ptx::{self, Kernel, Launch};
use crate::settings::SETTINGS;

const ELF: &[u8] = b"\x7fELF";
const MAX_DYNAMIC_SHARED_SIZE_BYTES: i32 = 8;

/// The whole of a cubin, or of PTX text without its zero.
///
/// # Safety
/// `start` must point to one of the two.
unsafe fn image<'a>(start: *const c_char) -> &'a [u8] {
    // SAFETY: both have a zero. A cubin's is in its header.
    let text = unsafe { CStr::from_ptr(start) }.to_bytes();
    if !text.starts_with(ELF) {
        return text;
    }
    // SAFETY: an ELF file has a header of 64 bytes.
    let header = unsafe { slice::from_raw_parts(start.cast::<u8>(), 64) };
    let field = |at: usize, size| header[at..][..size].iter().rfold(0, |sum, byte| sum << 8 | *byte as usize);
    let ends =
        [(32, 54), (40, 58)].map(|(offset, sizes)| field(offset, 8) + field(sizes, 2) * field(sizes + 2, 2));
    // SAFETY: it reaches to the end of its tables of segments and sections.
    unsafe { slice::from_raw_parts(start.cast(), ends[0].max(ends[1])) }
}

/// A cubin runs on its own major version, from its minor one on.
fn check_cubin(cubin: &[u8]) -> Result<(), i32> {
    // Version 8 of NVIDIA's ABI moved the architecture to the flags' second byte.
    let target = usize::from(cubin[if cubin[8] < 8 { 48 } else { 49 }]);
    if SETTINGS.runs_kernels() {
        eprintln!("simulated card: only PTX can be interpreted; add `cubin` to TEMPER_GPU_DISABLE");
    }
    let suits = target / 10 == SETTINGS.capability / 10 && target <= SETTINGS.capability;
    (suits && !SETTINGS.runs_kernels()).then_some(()).ok_or(NO_BINARY_FOR_GPU)
}

pub fn check_ptx(ptx: &str, driver: usize, capability: usize) -> Result<(), i32> {
    let directive = |name| ptx.lines().find_map(|line| line.strip_prefix(name)?.split([',', ' ']).next());
    let version = directive(".version ").and_then(|it| it.replace('.', "").parse::<usize>().ok());
    // PTX 8.0 came with CUDA 12.0, and 9.0 with 13.0. CUDA 12.6 brought no new one.
    let known =
        (driver / 1000 - 4) * 10 + driver % 1000 / 10 - usize::from((12_060..13_000).contains(&driver));
    if version.ok_or(INVALID_PTX)? > known {
        return Err(UNSUPPORTED_PTX_VERSION);
    }
    let target = directive(".target sm_").ok_or(INVALID_PTX)?;
    let number: usize = target.trim_end_matches(['a', 'f']).parse().map_err(|_| INVALID_PTX)?;
    let suits = if target.ends_with('a') { number == capability } else { number <= capability };
    suits.then_some(()).ok_or(INVALID_PTX)
}

fn load(card: &mut Card, image: &[u8]) -> Result<Module, i32> {
    if image.starts_with(ELF) {
        return check_cubin(image).map(|()| Module::Unread(image.into()));
    }
    let text = String::from_utf8_lossy(image);
    check_ptx(&text, SETTINGS.driver, SETTINGS.capability)?;
    if !SETTINGS.runs_kernels() {
        return Ok(Module::Unread(
            ptx::entries(&text).flat_map(|(name, _)| name.bytes().chain([0])).collect(),
        ));
    }
    let kernels =
        ptx::load(&text, &mut card.global).inspect_err(|fault| eprintln!("simulated card: {fault}"));
    kernels.map(Module::Parsed).map_err(|_| INVALID_PTX)
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleLoadData(module: Out<'_, usize>, start: *const c_char) -> i32 {
    // SAFETY: the caller gives a cubin, or PTX text that ends in a zero.
    let image = unsafe { image(start) };
    if let Some(folder) = &SETTINGS.modules {
        let mut hasher = DefaultHasher::new();
        image.hash(&mut hasher);
        let kind = if image.starts_with(ELF) { "cubin" } else { "ptx" };
        std::fs::write(format!("{folder}/{:016x}.{kind}", hasher.finish()), image)
            .expect("the folder for modules can be written");
    }
    call_in_context(|card| {
        let loaded = load(card, image)?;
        card.modules.push(loaded);
        module.write(card.modules.len());
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuModuleGetFunction(
    function: Out<'_, usize>,
    module: usize,
    name: *const c_char,
) -> i32 {
    // SAFETY: the caller gives a name that ends in a zero.
    let name = unsafe { CStr::from_ptr(name) }.to_string_lossy().into_owned();
    call(|card| {
        let module = module.wrapping_sub(1);
        let exists = match card.modules.get(module).ok_or(INVALID_HANDLE)? {
            Module::Parsed(kernels) => kernels.iter().any(|kernel| kernel.name == name),
            Module::Unread(bytes) => bytes.split(|byte| *byte == 0).any(|found| found == name.as_bytes()),
        };
        exists.then_some(()).ok_or(NOT_FOUND)?;
        let known = card.functions.iter().position(|it| it.module == module && it.name == name);
        let place = known.unwrap_or_else(|| {
            card.functions.push(Function { name, module, shared_bytes: None });
            card.functions.len() - 1
        });
        function.write(place + 1);
        Ok(())
    })
}

fn find<'a>(modules: &'a [Module], function: &Function) -> Option<&'a Kernel> {
    let Module::Parsed(kernels) = &modules[function.module] else { return None };
    kernels.iter().find(|kernel| kernel.name == function.name)
}

#[unsafe(no_mangle)]
pub extern "C" fn cuFuncSetAttribute(function: usize, attribute: i32, value: u32) -> i32 {
    call_while_capturing(|Card { modules, functions, .. }| {
        let function = functions.get_mut(function.wrapping_sub(1)).ok_or(INVALID_HANDLE)?;
        if attribute == MAX_DYNAMIC_SHARED_SIZE_BYTES {
            let fixed = find(modules, function).map_or(0, |kernel| kernel.shared_bytes);
            require(fixed + value as usize <= SETTINGS.limits().shared_bytes)?;
            function.shared_bytes = Some(value as usize);
        }
        Ok(())
    })
}

fn inject_fault(kernel: &str) -> Result<(), Fault> {
    let fault = SETTINGS.fault.as_ref().and_then(|fault| fault.split_once(':'));
    match fault.filter(|(_, part)| kernel.contains(part)) {
        None => Ok(()),
        Some(("crash", _)) => std::process::abort(),
        Some(("hang", _)) => loop {
            std::thread::park();
        },
        Some(_) => Err(format!("{kernel}: an illegal address, as SIMULATED_CUDA_FAULT asks")),
    }
}

#[unsafe(no_mangle)]
pub unsafe extern "C" fn cuLaunchKernel(
    function: usize,
    grid_x: u32,
    grid_y: u32,
    grid_z: u32,
    block_x: u32,
    block_y: u32,
    block_z: u32,
    shared_bytes: u32,
    stream: usize,
    arguments: *const *const u8,
) -> i32 {
    let [grid, block] =
        [[grid_x, grid_y, grid_z], [block_x, block_y, block_z]].map(|size| size.map(|side| side as usize));
    let shared_bytes = shared_bytes as usize;
    call_while_capturing(|card| {
        card.order.end_of(stream).ok_or(INVALID_HANDLE)?;
        let function = card.functions.get(function.wrapping_sub(1)).ok_or(INVALID_HANDLE)?.clone();
        let kernel = find(&card.modules, &function);
        let unasked = DEFAULT_SHARED_BYTES.saturating_sub(kernel.map_or(0, |kernel| kernel.shared_bytes));
        require(shared_bytes <= function.shared_bytes.unwrap_or(unasked))?;
        require(grid_y.max(grid_z) <= 65_535 && block_z <= 64 && !grid.contains(&0))?;
        let most_threads = kernel.and_then(|kernel| kernel.most_threads).unwrap_or(1024);
        require((1..=most_threads).contains(&block.iter().product()))?;

        let mut parameters = Vec::new();
        for (index, (offset, size)) in kernel.iter().flat_map(|kernel| &kernel.parameters).enumerate() {
            parameters.resize(*offset, 0);
            // SAFETY: the caller gives a pointer to each parameter's value.
            parameters.extend(unsafe { slice::from_raw_parts(*arguments.add(index), *size) });
        }
        let launch = Launch { grid, block, shared_bytes, parameters, reverse: SETTINGS.reverse };
        let name = function.name.clone();
        let run = Arc::new(move |global: &mut Global, modules: &[Module]| {
            inject_fault(&function.name)?;
            find(modules, &function).map_or(Ok(()), |kernel| ptx::run(kernel, launch.clone(), global))?;
            Ok(global.take_footprint())
        });
        card.launch(stream, Task { name, run });
        Ok(())
    })
}
