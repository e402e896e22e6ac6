//! A stand-in for `libcuda.so` that interprets PTX on the CPU, and for cuBLASLt and NCCL beside it.
//!
//! With it, an unchanged `temper` runs its whole CUDA path: its runtime, NVRTC's real output, warps
//! of 32, bf16, and tensor-core instructions as the PTX manual defines them. It refuses misaligned and
//! stray accesses as a card does, and fills fresh memory with NaNs. It also reports what a card lets
//! pass: a use of memory by two streams, or of shared memory by two warps, that nothing orders. It says
//! nothing about speed.
//!
//! | variable | meaning |
//! |---|---|
//! | `SIMULATED_CUDA_CAPABILITY` | 75, 80, 86 (the default), 89, 90, 100 or 120 |
//! | `SIMULATED_CUDA_CARDS` | how many cards there are, of which a process may use one; 1 by default |
//! | `SIMULATED_CUDA_DRIVER` | the driver's CUDA version, as `cuDriverGetVersion` gives it; 13040 by default |
//! | `SIMULATED_CUDA_MIB` | the card's memory; 1,024 by default |
//! | `SIMULATED_CUDA_TAKEN_MIB` | how much of it another program holds |
//! | `SIMULATED_CUDA_MODULES` | a folder that gets every module that is loaded, PTX or cubin |
//! | `SIMULATED_CUDA_SKIP` | opcodes that start with this do nothing, as on a faulty card; `all` runs no kernel and backs no memory, so any model fits the host, and cubins load |
//! | `SIMULATED_CUDA_FAULT` | `illegal:TEXT`, `crash:TEXT` or `hang:TEXT`: what a kernel does whose name holds the text |
//! | `SIMULATED_CUDA_INIT` | the status that `cuInit` returns |
//! | `SIMULATED_CUDA_REVERSE` | if set, blocks and warps run from the last to the first |
//! | `SIMULATED_CUDA_WRONG` | `first` or `all`: which of cuBLASLt's algorithms lose half of each sum |
//! | `SIMULATED_CUDA_COUNTS` | a file that gets the launches, copies, waits and allocations of the profiler's range, or else of the whole process, on the first card, as JSON |

mod blas;
mod card;
mod counts;
mod driver;
mod global;
mod nccl;
mod order;
mod pinned;
mod ptx;
mod settings;
mod wide;

/// Why a kernel could not be loaded, or work stopped.
type Fault = String;
