//! One copy of NVRTC, loaded by its path.

use std::ffi::{CStr, CString, c_char, c_void};
use std::path::Path;
use std::ptr;
use std::sync::{Once, PoisonError, RwLock};

use libloading::Library;

use crate::version::Version;

type Program = *mut c_void;

#[derive(Debug)]
pub(crate) struct Nvrtc {
    library: Library,
    /// NVRTC opens this by its bare name, which leads here while it stays loaded.
    _builtins: Option<Library>,
    pub version: Version,
    /// The capabilities that it compiles for.
    pub capabilities: Vec<Version>,
}

/// Calls a function of NVRTC's, and gives whether it succeeded.
macro_rules! call {
    ($library:expr, $name:expr, $($argument:expr => $kind:ty),*) => {
        $library.get::<unsafe extern "C" fn($($kind),*) -> i32>($name).is_ok_and(|call| call($($argument),*) == 0)
    };
}

/// Held for reading by every compilation.
static COMPILING: RwLock<()> = RwLock::new(());

/// An exit destroys NVRTC's statics, which would crash a thread that is still compiling.
extern "C" fn stop_compiling() {
    static STOPPED: Once = Once::new();
    STOPPED.call_once(|| std::mem::forget(COMPILING.write()));
}

impl Nvrtc {
    pub fn load(path: &Path) -> Option<Self> {
        let (mut major, mut minor, mut count) = (0, 0, 0);
        // SAFETY: a library of this name is NVRTC, and these signatures hold in every release that has them.
        // The list has room for as many capabilities as it has just named.
        unsafe {
            let library = Library::new(path).ok()?;
            let answers = call!(library, "nvrtcVersion", &raw mut major => *mut u32, &raw mut minor => *mut u32)
                && call!(library, "nvrtcGetNumSupportedArchs", &raw mut count => *mut u32);
            let mut numbers = vec![0; count as usize];
            (answers && call!(library, "nvrtcGetSupportedArchs", numbers.as_mut_ptr() => *mut u32))
                .then_some(())?;
            let version = Version(major, minor);
            let builtins = Library::new(path.with_file_name(format!("libnvrtc-builtins.so.{version}"))).ok();
            let capabilities = numbers.into_iter().map(Version::from_architecture).collect();
            Some(Self { library, _builtins: builtins, version, capabilities })
        }
    }

    /// The `product` of compiling `source`, which is `CUBIN` or `PTX`, or else the compiler's messages.
    pub fn compile(&self, source: &str, options: &[String], product: &str) -> Result<Vec<u8>, String> {
        let text = |text: &str| CString::new(text).map_err(|error| error.to_string());
        let source = text(source)?;
        let options = options.iter().map(|option| text(option)).collect::<Result<Vec<_>, _>>()?;
        let options: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        let _compiling = COMPILING.read().unwrap_or_else(PoisonError::into_inner);
        // SAFETY: the handler is a plain function. Handlers run in reverse, and NVRTC adds its own as it goes.
        unsafe { libc::atexit(stop_compiling) };
        let (library, mut program) = (&self.library, ptr::null_mut());
        // SAFETY: the strings outlive the program, which only this thread uses, and each buffer has the size that
        // NVRTC has just asked for.
        unsafe {
            // If this fails, so does compiling the null program.
            _ = call!(library, "nvrtcCreateProgram", &raw mut program => *mut Program, source.as_ptr() => *const c_char,
                ptr::null() => *const c_char, 0 => i32, ptr::null() => *const c_void, ptr::null() => *const c_void);
            let fetch = |name: &str| {
                let mut size = 0;
                _ = call!(library, &format!("nvrtcGet{name}Size"), program => Program, &raw mut size => *mut usize);
                let mut bytes = vec![0; size];
                _ = call!(library, &format!("nvrtcGet{name}"), program => Program, bytes.as_mut_ptr() => *mut u8);
                bytes
            };
            let result = match call!(library, "nvrtcCompileProgram", program => Program,
                options.len() as i32 => i32, options.as_ptr() => *const *const c_char)
            {
                true => Ok(fetch(product)),
                false => Err(CStr::from_bytes_until_nul(&fetch("ProgramLog"))
                    .unwrap_or_default()
                    .to_string_lossy()
                    .into()),
            };
            _ = call!(library, "nvrtcDestroyProgram", &raw mut program => *mut Program);
            result
        }
    }
}
