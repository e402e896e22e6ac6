//! Large products through cuBLASLt. Each algorithm is checked on its first real operands before it is trusted.

mod library;
mod sys;

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use cubecl_runtime::memory_management::ManagedMemoryHandle;

use crate::card::{Card, driver_version};
use crate::driver::{Address, RawStream, Result};
use crate::kernel::{Grid, Launch, Source};
use crate::toolkit::BlasLibrary;
use library::Library;
use sys::Algorithm;

/// The elements of a result that are worked out again.
const SAMPLES: usize = 128;

/// The type of a matrix's values.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub enum Element {
    F32,
    F16,
    Bf16,
}

/// How a row-major matrix lies in memory.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct Storage {
    /// The type of its values.
    pub element: Element,
    /// The values from one row to the next.
    pub stride: usize,
    /// A power of two, at most 256, that divides its address.
    pub alignment: u32,
}

/// `output[rows, columns] = x[rows, depth]·weight`, summed in f32 and rounded once. f32 never becomes TF32.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[allow(missing_docs)]
pub struct Product {
    pub rows: usize,
    pub depth: usize,
    pub columns: usize,
    pub x: Storage,
    /// Of `x`'s type.
    pub weight: Storage,
    /// Of `x`'s type, or f32.
    pub output: Storage,
    /// Whether the weight is stored as `[columns, depth]`, as a linear layer's is.
    pub transposes_weight: bool,
    /// Whether a row of the output's type joins every row's sum.
    pub has_bias: bool,
    /// Whether what the output holds joins the sum.
    pub accumulates: bool,
}

#[derive(Debug, Clone, Copy)]
pub(crate) struct Addresses {
    pub x: Address,
    pub weight: Address,
    pub output: Address,
    /// Zero if there is none.
    pub bias: Address,
}

/// What choosing an algorithm needs of a card.
pub(crate) trait Bench {
    /// A buffer that is held for as long as the handle.
    fn buffer(&mut self, bytes: usize) -> Result<(ManagedMemoryHandle, Address)>;
    /// Hands all queued work to the driver, and gives the stream unless some has failed.
    fn stream(&mut self) -> Option<RawStream>;
    /// Launches a kernel, and reads `count` bytes that it writes at `result`.
    ///
    /// # Safety
    /// The parameters must be the entry's, and keep it within live memory, of which `result` has `count` bytes.
    unsafe fn run(&mut self, source: Source, launch: Launch, result: (Address, usize)) -> Result<Vec<u8>>;
}

/// A product and the algorithm for it.
#[derive(Debug, Clone)]
pub(crate) struct Plan {
    library: Arc<Library>,
    product: Product,
    algorithm: Algorithm,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
enum Verdict {
    Right,
    Wrong,
    /// The operands were zero or not finite, so the next ones must tell.
    Unknown,
}

/// A card's plans.
#[derive(Debug, Default)]
pub(crate) struct Products {
    library: OnceLock<Result<(Arc<Library>, ManagedMemoryHandle)>>,
    known: Mutex<Known>,
}

#[derive(Debug, Default)]
struct Known {
    /// Nothing, where no algorithm passed.
    plans: HashMap<Product, Option<Plan>>,
    /// The algorithms that passed, each with a product whose row count is left out.
    trusted: HashSet<(Product, Algorithm)>,
    rejected: usize,
}

impl Plan {
    /// # Safety
    /// The addresses must hold matrices as the product describes them.
    pub unsafe fn run(&self, at: Addresses, stream: RawStream) -> Result {
        // SAFETY: the caller vouches for them.
        unsafe {
            self.library.multiply((&self.product, &self.algorithm), at, self.product.accumulates, stream)
        }
    }

    /// Overwrites the output. Only the first `rows` rows of `x` need hold values.
    unsafe fn spot_check(&self, at: Addresses, rows: usize, bench: &mut impl Bench) -> Result<Verdict> {
        let Some(stream) = bench.stream() else { return Ok(Verdict::Unknown) };
        let (product, times) = (&self.product, 1 + usize::from(self.product.accumulates));
        for accumulates in [false, true].into_iter().take(times) {
            // SAFETY: the caller vouches for the matrices.
            if unsafe { self.library.multiply((product, &self.algorithm), at, accumulates, stream) }.is_err()
            {
                return Ok(Verdict::Wrong);
            }
        }
        let (_held, verdicts) = bench.buffer(SAMPLES)?;
        let mut launch =
            Launch::of("spot_check", Grid { blocks: [SAMPLES, 1, 1], threads: 32, shared_bytes: 0 });
        let Product { depth, columns, x, weight, output, .. } = *product;
        let steps = if product.transposes_weight { [1, weight.stride] } else { [weight.stride, 1] };
        let (kinds, strides) =
            ([x.element as usize, output.element as usize], [x.stride, steps[0], steps[1], output.stride]);
        let numbers = [&kinds[..], &[rows, depth, columns], &strides, &[times]].concat();
        let addresses = [at.x, at.weight, at.bias, at.output, verdicts];
        addresses
            .into_iter()
            .chain(numbers.iter().map(|it| *it as u64))
            .for_each(|word| launch.push(&[word]));
        let source =
            Source { name: "spot_check", files: vec![include_str!("spot_check.cu")], constants: Vec::new() };
        // SAFETY: the kernel reads within the same matrices, and writes a byte for each sample.
        let verdicts = unsafe { bench.run(source, launch, (verdicts, SAMPLES)) }?;
        let any = |verdict: Verdict| verdicts.contains(&(verdict as u8));
        Ok([Verdict::Wrong, Verdict::Right]
            .into_iter()
            .find(|verdict| any(*verdict))
            .unwrap_or(Verdict::Unknown))
    }
}

impl Products {
    fn known(&self) -> MutexGuard<'_, Known> {
        self.known.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The answer for `product`, if there is one yet.
    pub fn plan(&self, product: &Product) -> Option<Option<Plan>> {
        match self.library.get() {
            Some(Err(_)) => Some(None),
            _ => self.known().plans.get(product).cloned(),
        }
    }

    pub fn rejected(&self) -> usize {
        self.known().rejected
    }

    /// The library, or why there is none. A lack of memory is the outer error, as it may pass.
    fn library(&self, card: &Card, bench: &mut impl Bench) -> Result<Result<Arc<Library>>> {
        if self.library.get().is_none() {
            let started = match driver_version().and_then(|driver| BlasLibrary::find(driver, card.capability))
            {
                Ok(found) => {
                    // What NVIDIA advises.
                    let bytes = if card.capability.0 >= 9 { 32 << 20 } else { 4 << 20 };
                    let (held, workspace) = bench.buffer(bytes)?;
                    Library::start(found, workspace, bytes).map(|library| (Arc::new(library), held))
                }
                Err(why) => Err(why),
            };
            self.library.get_or_init(|| started);
        }
        Ok(self.library.wait().as_ref().map(|(library, _)| library.clone()).map_err(String::clone))
    }

    /// The first of the library's algorithms that gets `product` right. Checking one overwrites the output.
    ///
    /// # Safety
    /// The addresses must hold matrices as `product` describes them, and `rows` be from one to its own.
    pub unsafe fn choose(
        &self,
        (product, rows): (Product, usize),
        at: Addresses,
        card: &Card,
        bench: &mut impl Bench,
    ) -> Result<Option<Plan>> {
        let Ok(library) = self.library(card, bench)? else { return Ok(None) };
        let (any_rows, mut chosen) = (Product { rows: 0, ..product }, None);
        for algorithm in library.algorithms(&product, at.bias).unwrap_or_default() {
            let plan = Plan { library: library.clone(), product, algorithm };
            let is_trusted = self.known().trusted.contains(&(any_rows, algorithm));
            // SAFETY: the caller vouches for the matrices.
            match if is_trusted { Verdict::Right } else { unsafe { plan.spot_check(at, rows, bench) }? } {
                Verdict::Unknown => return Ok(Some(plan)),
                Verdict::Wrong => self.known().rejected += 1,
                Verdict::Right => {
                    self.known().trusted.insert((any_rows, algorithm));
                    chosen = Some(plan);
                    break;
                }
            }
        }
        self.known().plans.insert(product, chosen.clone());
        Ok(chosen)
    }
}
