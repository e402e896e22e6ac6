//! What is used of `mpi.h`, in the two ABIs that clusters have.

#![allow(non_snake_case)]

use std::ffi::c_void;
use std::ptr;

use libloading::Library;

pub const THREAD_SERIALIZED: i32 = 2;

/// The constants that differ. A handle `H` is an `int` in MPICH and its kin, and an address in Open MPI.
#[derive(Clone, Copy)]
pub struct Abi<H> {
    pub world: H,
    pub byte: H,
    pub float: H,
    pub sum: H,
    pub errors_return: H,
    pub in_place: usize,
    pub status_ignore: usize,
}

pub const MPICH: Abi<i32> = Abi {
    world: 0x4400_0000,
    byte: 0x4c00_010d,
    float: 0x4c00_040a,
    sum: 0x5800_0003,
    errors_return: 0x5400_0001,
    in_place: usize::MAX,
    status_ignore: 1,
};

/// Nothing, unless `library` is Open MPI.
pub fn open_mpi(library: &Library) -> Option<Abi<usize>> {
    // SAFETY: only the symbol's address is taken.
    let address = |name: &str| Some(unsafe { library.get::<*const c_void>(name) }.ok()?.addr());
    Some(Abi {
        world: address("ompi_mpi_comm_world")?,
        byte: address("ompi_mpi_byte")?,
        float: address("ompi_mpi_float")?,
        sum: address("ompi_mpi_op_sum")?,
        errors_return: address("ompi_mpi_errors_return")?,
        in_place: 1,
        status_ignore: 0,
    })
}

macro_rules! functions {
    ($($name:ident($($kind:ty),*);)*) => {
        /// Each returns 0, or an error's code.
        pub struct Functions<H> {
            $(pub $name: unsafe extern "C" fn($($kind),*) -> i32,)*
        }

        impl<H> Functions<H> {
            /// # Safety
            /// `library` must be an MPI whose handles are `H`.
            pub unsafe fn load(library: Library) -> Result<Self, libloading::Error> {
                // MPI cannot be unloaded once it has started.
                let library = Box::leak(Box::new(library));
                // SAFETY: the signatures are the standard's.
                Ok(Self { $($name: *unsafe { library.get(stringify!($name)) }?,)* })
            }
        }
    };
}

functions! {
    MPI_Init_thread(*mut i32, *mut c_void, i32, *mut i32);
    MPI_Finalize();
    MPI_Comm_set_errhandler(H, H);
    MPI_Comm_rank(H, *mut i32);
    MPI_Comm_size(H, *mut i32);
    MPI_Isend(*const u8, i32, H, i32, i32, H, *mut H);
    MPI_Irecv(*mut u8, i32, H, i32, i32, H, *mut H);
    MPI_Iallreduce(usize, *mut u8, i32, H, H, H, *mut H);
    MPI_Iallgather(usize, i32, H, *mut u8, i32, H, H, *mut H);
    MPI_Iallgatherv(usize, i32, H, *mut u8, *const i32, *const i32, H, H, *mut H);
    MPI_Test(*mut H, *mut i32, usize);
}

impl<H: Copy> Functions<H> {
    /// Starts MPI, and returns this process's rank and the number of processes.
    ///
    /// # Safety
    /// `abi` must be the library's, and MPI not yet started.
    pub unsafe fn start(&self, abi: &Abi<H>) -> Result<[usize; 2], String> {
        let (mut threads, mut rank, mut size) = (0, 0, 0);
        // SAFETY: MPI takes no arguments as null pointers, and the others are to live integers.
        unsafe {
            check((self.MPI_Init_thread)(
                ptr::null_mut(),
                ptr::null_mut(),
                THREAD_SERIALIZED,
                &raw mut threads,
            ))?;
            check((self.MPI_Comm_set_errhandler)(abi.world, abi.errors_return))?;
            check((self.MPI_Comm_rank)(abi.world, &raw mut rank))?;
            check((self.MPI_Comm_size)(abi.world, &raw mut size))?;
        }
        if threads < THREAD_SERIALIZED {
            return Err("this MPI was built without threads; install another".into());
        }
        Ok([rank as usize, size as usize])
    }
}

pub fn check(code: i32) -> Result<(), String> {
    if code == 0 { Ok(()) } else { Err(format!("MPI failed with code {code}")) }
}
