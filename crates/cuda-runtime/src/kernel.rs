//! Kernels, from their source to their launch.

use std::collections::HashMap;
use std::ffi::{CString, c_void};
use std::ptr;
use std::sync::{Mutex, OnceLock, PoisonError};

use cudarc::driver::sys;

use crate::driver::{RawStream, Result, check};

/// A module of CUDA C++.
#[derive(Debug, Clone)]
pub struct Source {
    /// Tells it from every module with other `files`, so that a launch need not read them.
    pub name: &'static str,
    /// Texts that are compiled as one.
    pub files: Vec<&'static str>,
    /// Macros that are defined before them.
    pub constants: Vec<(&'static str, i64)>,
}

impl Source {
    pub(crate) fn text(&self) -> String {
        let macros = self.constants.iter().map(|(name, value)| format!("#define {name} {value}\n"));
        macros.collect::<String>() + &self.files.join("\n")
    }
}

/// The shape of a launch.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Grid {
    /// Blocks along each axis. A launch with none does nothing.
    pub blocks: [usize; 3],
    /// Threads in each block.
    pub threads: usize,
    /// Dynamic shared memory of each block.
    pub shared_bytes: usize,
}

/// A compiled module.
pub(crate) struct Image {
    pub bytes: Vec<u8>,
    /// The name and shared memory of a CubeCL kernel, which only compiling tells.
    pub only_entry: Option<(String, usize)>,
}

/// A module that may still be compiling.
#[derive(Default)]
pub(crate) struct Module {
    pub image: OnceLock<Result<Image>>,
    loaded: Mutex<Loaded>,
}

/// The driver's handles, as numbers.
#[derive(Default)]
struct Loaded {
    module: usize,
    /// Each entry's function, and the most shared memory that it is allowed so far.
    functions: HashMap<String, (usize, usize)>,
}

pub(crate) struct Launch {
    /// Without one, the module's only entry.
    pub entry: Option<&'static str>,
    pub blocks: [u32; 3],
    pub threads: [u32; 3],
    pub shared_bytes: usize,
    /// The parameters' bytes. Each starts at a word.
    pub words: Vec<u64>,
    pub starts: Vec<usize>,
}

impl Launch {
    pub fn new(
        entry: Option<&'static str>,
        blocks: [u32; 3],
        threads: [u32; 3],
        shared_bytes: usize,
    ) -> Self {
        Self {
            entry,
            blocks,
            threads,
            shared_bytes,
            words: Vec::with_capacity(32),
            starts: Vec::with_capacity(16),
        }
    }

    pub fn of(entry: &'static str, Grid { blocks, threads, shared_bytes }: Grid) -> Self {
        // The driver refuses a side that is too long.
        let side = |count| u32::try_from(count).unwrap_or(u32::MAX);
        Self::new(Some(entry), blocks.map(side), [side(threads), 1, 1], shared_bytes)
    }

    /// Adds a parameter. One that is shorter than a word lies in the word's low bytes, which come first.
    pub fn push(&mut self, words: &[u64]) {
        self.starts.push(self.words.len());
        self.words.extend_from_slice(words);
    }
}

impl Module {
    fn function(&self, image: &Image, name: &str, shared_bytes: usize) -> Result<sys::CUfunction> {
        let loaded = &mut *self.loaded.lock().unwrap_or_else(PoisonError::into_inner);
        if loaded.module == 0 {
            let mut module = ptr::null_mut();
            // SAFETY: the image is NVRTC's, whole.
            check(unsafe { sys::cuModuleLoadData(&raw mut module, image.bytes.as_ptr().cast()) }, "loading")?;
            loaded.module = module as usize;
        }
        if !loaded.functions.contains_key(name) {
            let (mut function, text) = (ptr::null_mut(), CString::new(name).unwrap_or_default());
            // SAFETY: the module is never unloaded, and the name ends in a zero.
            let status =
                unsafe { sys::cuModuleGetFunction(&raw mut function, loaded.module as _, text.as_ptr()) };
            check(status, "loading")?;
            loaded.functions.insert(name.into(), (function as usize, 0));
        }
        let (function, allowed) = loaded.functions.get_mut(name).expect("it was just added");
        if shared_bytes > *allowed {
            let most = sys::CUfunction_attribute::CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES;
            // SAFETY: the function is never unloaded.
            let status = unsafe { sys::cuFuncSetAttribute(*function as _, most, shared_bytes as i32) };
            check(status, &format!("allowing {shared_bytes} bytes of shared memory to"))?;
            *allowed = shared_bytes;
        }
        Ok(*function as _)
    }

    /// Waits for the compiler if need be.
    ///
    /// # Safety
    /// The parameters must be the entry's, and keep it within live memory.
    pub unsafe fn launch(&self, launch: &Launch, stream: RawStream) -> Result {
        let image = self.image.wait().as_ref()?;
        let (name, shared_bytes) = match &image.only_entry {
            Some((name, shared_bytes)) => (name.as_str(), *shared_bytes),
            None => (launch.entry.unwrap_or_default(), launch.shared_bytes),
        };
        let named = |fault| format!("{fault} {name}");
        let function = self.function(image, name, shared_bytes).map_err(named)?;
        let mut parameters: Vec<*mut c_void> =
            launch.starts.iter().map(|start| launch.words[*start..].as_ptr().cast_mut().cast()).collect();
        let ([x, y, z], [width, height, depth]) = (launch.blocks, launch.threads);
        let (shared, parameters) = (shared_bytes as u32, parameters.as_mut_ptr());
        // SAFETY: the caller vouches for the parameters, which the driver copies before it returns.
        let status = unsafe {
            sys::cuLaunchKernel(
                function,
                x,
                y,
                z,
                width,
                height,
                depth,
                shared,
                stream.0,
                parameters,
                ptr::null_mut(),
            )
        };
        check(status, "launching").map_err(named)
    }
}
