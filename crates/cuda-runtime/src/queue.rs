//! Work on its way to the driver.
//!
//! A launch whose kernel is still compiling waits here, with all that follows it, while the host goes on. So the
//! kernels of a whole step compile side by side.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use crate::driver::{RawStream, Result};
use crate::graph::{Graph, Step, Tape};
use crate::kernel::{Image, Launch, Module};
use crate::pinned::{Offload, Staging};

/// What queued work may use.
pub(crate) struct Resources {
    pub stream: RawStream,
    pub staging: Staging,
    pub offload: Offload,
    pub graphs: HashMap<u64, Graph>,
}

type Task = dyn FnOnce(&mut Resources) -> Result + Send;

enum Work {
    /// With the module that it waits for, if any.
    Launch(Option<Arc<Module>>, Step),
    /// Of a host buffer or a graph. It happens even after a failure.
    Release(u64),
    /// What other processes wait for, which happens even after a failure too.
    Insisted(Box<dyn FnOnce(RawStream) + Send>),
    Other(Box<Task>),
}

pub(crate) struct Queue {
    pub resources: Resources,
    waiting: VecDeque<Work>,
    pub tape: Option<Tape>,
    /// The first failure since the last recovery. No work runs meanwhile, as its inputs could hold anything.
    fault: Option<String>,
    compilers: rayon::ThreadPool,
}

impl Queue {
    /// Each compiler takes a few hundred MiB.
    const MOST_COMPILERS: usize = 12;

    pub fn new() -> Result<Self> {
        let threads = std::thread::available_parallelism().map_or(1, usize::from).min(Self::MOST_COMPILERS);
        let compilers = rayon::ThreadPoolBuilder::new().num_threads(threads).stack_size(32 << 20).build();
        Ok(Self {
            resources: Resources {
                stream: RawStream::new()?,
                staging: Staging::new()?,
                offload: Offload::new()?,
                graphs: HashMap::new(),
            },
            waiting: VecDeque::new(),
            tape: None,
            fault: None,
            compilers: compilers.map_err(|error| error.to_string())?,
        })
    }

    /// A module that starts to compile now.
    pub fn compile(&self, compile: impl FnOnce() -> Result<Image> + Send + 'static) -> Arc<Module> {
        let module = Arc::<Module>::default();
        let result = module.clone();
        self.compilers.spawn_fifo(move || {
            let compiled = catch_unwind(AssertUnwindSafe(compile));
            result
                .image
                .get_or_init(|| compiled.unwrap_or_else(|_| Err("a kernel's compiler panicked".into())));
        });
        module
    }

    /// Keeps the failure, if it is the first.
    pub fn note<T>(&mut self, result: Result<T>) -> Option<T> {
        result.map_err(|fault| _ = self.fault.get_or_insert(fault)).ok()
    }

    pub fn has_failed(&self) -> bool {
        self.fault.is_some()
    }

    /// # Safety
    /// The parameters must be the entry's, and keep it within live memory.
    pub unsafe fn launch(&mut self, module: Arc<Module>, launch: Launch) {
        if !launch.blocks.contains(&0) {
            let awaited = module.image.get().is_none().then(|| module.clone());
            // SAFETY: the caller vouches for it, and whoever replays it does so again.
            self.push_step(awaited, Arc::new(move |stream| unsafe { module.launch(&launch, stream) }));
        }
    }

    pub fn push_step(&mut self, awaited: Option<Arc<Module>>, step: Step) {
        self.tape.iter_mut().for_each(|tape| tape.steps.push(step.clone()));
        self.waiting.push_back(Work::Launch(awaited, step));
        self.advance(false);
    }

    /// Work that a replay would miss.
    pub fn push(&mut self, work: impl FnOnce(&mut Resources) -> Result + Send + 'static) {
        self.spoil_tape();
        self.push_lasting(work);
    }

    /// Work whose result a replay still finds.
    pub fn push_lasting(&mut self, work: impl FnOnce(&mut Resources) -> Result + Send + 'static) {
        self.waiting.push_back(Work::Other(Box::new(work)));
        self.advance(false);
    }

    pub fn insist(&mut self, work: impl FnOnce(RawStream) + Send + 'static) {
        self.spoil_tape();
        self.waiting.push_back(Work::Insisted(Box::new(work)));
        self.advance(false);
    }

    pub fn spoil_tape(&mut self) {
        self.tape.iter_mut().for_each(|tape| tape.is_spoilt = true);
    }

    pub fn release(&mut self, id: u64) {
        self.waiting.push_back(Work::Release(id));
        self.advance(false);
    }

    /// Hands work to the driver: all of it if `waits`, or else up to the first kernel that is still compiling.
    pub fn advance(&mut self, waits: bool) {
        while let Some(work) = self.waiting.pop_front() {
            let result = match work {
                Work::Release(id) => {
                    self.resources.offload.release(id);
                    self.resources.graphs.remove(&id);
                    continue;
                }
                Work::Insisted(work) => {
                    work(self.resources.stream);
                    continue;
                }
                // No compiler is left running when the failure is reported, and the program perhaps ends.
                Work::Launch(Some(module), _) if self.has_failed() => {
                    module.image.wait();
                    continue;
                }
                _ if self.has_failed() => continue,
                Work::Launch(Some(ref module), _) if !waits && module.image.get().is_none() => {
                    return self.waiting.push_front(work);
                }
                Work::Launch(_, step) => step(self.resources.stream),
                Work::Other(work) => work(&mut self.resources),
            };
            self.note(result);
        }
    }

    /// Waits for the card, and keeps any failure for [`report`](Self::report).
    pub fn finish(&mut self) {
        self.advance(true);
        let finished = self.resources.stream.finish();
        self.note(finished);
    }

    /// Reporting a failure does not end it, as burn's tuner drops the reports that it gets.
    pub fn report(&self) -> Result {
        self.fault.clone().map_or(Ok(()), Err)
    }

    /// Lets later work run again.
    pub fn recover(&mut self) {
        self.advance(true);
        if self.fault.take().is_some() {
            // The work that would have ordered these copies was dropped.
            drop(self.resources.offload.stream.finish());
        }
    }
}
