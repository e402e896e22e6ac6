//! Each detector must fire without the wait that it asks for, and stay quiet with it.

use std::mem::MaybeUninit;
use std::ptr;
use std::sync::{Mutex, MutexGuard, PoisonError};

use super::copy::{cuMemcpyDtoHAsync_v2, cuMemcpyHtoDAsync_v2};
use super::device::cuCtxSetCurrent;
use super::graph::*;
use super::launch::*;
use super::memory::*;
use super::status::*;
use super::stream::*;
use crate::card::{Card, card};

const PTX: &std::ffi::CStr = c".version 8.0\n.target sm_80\n.visible .entry fill(.param .u64 out) {
    ld.param.u64 %rd1, [out]; st.global.u32 [%rd1], 7; ret; }";

fn made<T>(make: impl FnOnce(Out<'_, T>) -> i32) -> T {
    let mut value = MaybeUninit::uninit();
    assert_eq!(make(&mut value), SUCCESS);
    // SAFETY: a call that succeeds writes its result.
    unsafe { value.assume_init() }
}

/// A fresh card, which no other test uses meanwhile.
pub struct Bench {
    kernels: usize,
    copies: usize,
    function: usize,
    device: u64,
    host: *mut u32,
    _turn: MutexGuard<'static, ()>,
}

impl Bench {
    pub fn new() -> Self {
        static TURN: Mutex<()> = Mutex::new(());
        let _turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
        *card() = Card::default();
        cuCtxSetCurrent(1);
        // SAFETY: both texts end in a zero.
        let function = unsafe {
            let module = made(|module| cuModuleLoadData(module, PTX.as_ptr()));
            made(|function| cuModuleGetFunction(function, module, c"fill".as_ptr()))
        };
        let [kernels, copies] = [(); 2].map(|()| made(|stream| cuStreamCreate(stream)));
        let host = ptr::with_exposed_provenance_mut(made(|host| cuMemAllocHost_v2(host, 4)) as usize);
        Self { kernels, copies, function, device: made(|device| cuMemAlloc_v2(device, 512)), host, _turn }
    }

    fn launch(&self, target: u64, shared_bytes: u32) -> i32 {
        let arguments = [(&raw const target).cast()];
        // SAFETY: the kernel has one parameter, of eight bytes.
        unsafe {
            cuLaunchKernel(self.function, 1, 1, 1, 1, 1, 1, shared_bytes, self.kernels, arguments.as_ptr())
        }
    }

    fn fill(&self) {
        self.launch(self.device, 0);
    }

    fn download(&self) {
        // SAFETY: the pinned buffer has four bytes.
        unsafe { cuMemcpyDtoHAsync_v2(self.host.cast(), self.device, 4, self.copies) };
    }

    fn upload(&self, stream: usize) {
        // SAFETY: the pinned buffer has four bytes.
        unsafe { cuMemcpyHtoDAsync_v2(self.device + 256, self.host.cast(), 4, stream) };
    }

    fn replace_on_host(&self, value: u32) -> u32 {
        // SAFETY: the pinned buffer has four bytes.
        unsafe { self.host.replace(value) }
    }
}

fn record(stream: usize) -> usize {
    let event = made(|event| cuEventCreate(event));
    cuEventRecord(event, stream);
    event
}

#[test]
fn a_use_or_a_free_that_nothing_orders_is_a_fault() {
    type Step = fn(&Bench);
    let copies_wait: Step = |it| _ = cuStreamWaitEvent(it.copies, record(it.kernels));
    let kernels_wait: Step = |it| _ = cuStreamWaitEvent(it.kernels, record(it.copies));
    let host_waits: Step = |it| _ = cuEventSynchronize(record(it.copies));
    let cases: [[Step; 3]; 8] = [
        [Bench::fill, copies_wait, Bench::download],
        [Bench::download, kernels_wait, Bench::fill],
        [Bench::download, host_waits, Bench::fill],
        [Bench::download, kernels_wait, |it| it.upload(it.kernels)],
        [Bench::download, kernels_wait, |it| _ = cuMemFreeAsync(it.device, it.kernels)],
        [Bench::download, host_waits, |it| _ = cuMemFree_v2(it.device)],
        [Bench::download, host_waits, |it| _ = cuMemFreeHost(it.host.addr() as u64)],
        [
            |it| it.upload(it.copies),
            host_waits,
            |it| _ = (it.replace_on_host(1), cuStreamSynchronize(it.copies)),
        ],
    ];
    for (number, [first, wait, second]) in cases.into_iter().enumerate() {
        for (steps, faults) in [(&[first, wait, second][..], false), (&[first, second], true)] {
            let bench = Bench::new();
            steps.iter().for_each(|step| step(&bench));
            let fault = card().fault.clone();
            assert_eq!(
                fault.map(|it| it.contains("nothing orders")),
                faults.then_some(true),
                "case {number}"
            );
            assert_eq!(cuStreamSynchronize(bench.kernels) == ILLEGAL_ADDRESS, faults);
        }
    }
}

#[test]
fn an_event_orders_only_what_came_before_it_and_other_bytes_need_none() {
    let bench = Bench::new();
    let early = record(bench.kernels);
    bench.fill();
    bench.upload(bench.copies);
    cuStreamWaitEvent(bench.copies, early);
    assert_eq!(card().fault, None);
    bench.download();
    assert!(card().fault.is_some());
}

#[test]
fn a_download_lands_when_the_host_learns_of_it_and_only_a_wait_for_the_last_kernel_idles_the_card() {
    let bench = Bench::new();
    bench.fill();
    cuStreamWaitEvent(bench.copies, record(bench.kernels));
    bench.download();
    let done = record(bench.copies);
    assert_eq!((cuEventQuery(done), bench.replace_on_host(0)), (NOT_READY, u32::MAX));
    bench.launch(bench.device + 256, 0);
    cuEventSynchronize(done);
    assert_eq!((cuEventQuery(done), bench.replace_on_host(0)), (SUCCESS, 7));
    assert!(!card().counts.report().contains("waits"));
    cuStreamSynchronize(bench.kernels);
    assert!(card().counts.report().contains(r#""throttles": 1, "waits": 1"#));
}

#[test]
fn a_captured_launch_runs_only_when_replayed_and_a_wait_spoils_a_capture() {
    let bench = Bench::new();
    let first_byte = || card().global.bytes(bench.device, 1).unwrap()[0];
    cuStreamBeginCapture_v2(bench.kernels);
    bench.fill();
    let graph = made(|graph| cuStreamEndCapture(bench.kernels, graph));
    let executable = made(|executable| cuGraphInstantiateWithFlags(executable, graph));
    assert_eq!((cuGraphDestroy(graph), first_byte()), (SUCCESS, 0xff));
    assert_eq!((cuGraphLaunch(executable, bench.kernels), first_byte()), (SUCCESS, 7));

    cuStreamBeginCapture_v2(bench.kernels);
    assert_eq!(cuStreamSynchronize(bench.kernels), CAPTURE_UNSUPPORTED);
    assert_eq!(cuStreamEndCapture(bench.kernels, &mut MaybeUninit::uninit()), CAPTURE_INVALIDATED);
}

#[test]
fn refuses_unasked_shared_memory_and_ptx_for_a_later_driver_or_card() {
    let bench = Bench::new();
    assert_eq!([48 << 10, 49 << 10].map(|bytes| bench.launch(bench.device, bytes)), [SUCCESS, INVALID_VALUE]);
    let allow = |bytes| cuFuncSetAttribute(bench.function, 8, bytes);
    assert_eq!([100 << 10, 99 << 10].map(allow), [INVALID_VALUE, SUCCESS]);
    assert_eq!(bench.launch(bench.device, 99 << 10), SUCCESS);

    let check = |driver, capability| check_ptx(".version 8.7\n.target sm_90a\n", driver, capability);
    assert_eq!([check(12_080, 90), check(13_000, 90)], [Ok(()); 2]);
    assert_eq!([check(12_060, 90), check(12_080, 100)], [Err(UNSUPPORTED_PTX_VERSION), Err(INVALID_PTX)]);
}
