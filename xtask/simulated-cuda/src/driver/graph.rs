//! Capturing a stream's launches, and replaying them.

use std::thread;

use super::status::{
    CAPTURE_INVALIDATED, ILLEGAL_STATE, INVALID_VALUE, Out, call, call_on, call_while_capturing, require,
};
use crate::card::{Capture, Card, Task};

fn find(card: &Card, graph: usize) -> Result<Vec<Task>, i32> {
    card.graphs.get(graph.wrapping_sub(1)).cloned().flatten().ok_or(INVALID_VALUE)
}

fn keep(card: &mut Card, graph: Out<'_, usize>, tasks: Vec<Task>) {
    card.graphs.push(Some(tasks));
    graph.write(card.graphs.len());
}

/// Every mode is taken for the thread-local one.
#[unsafe(no_mangle)]
pub extern "C" fn cuStreamBeginCapture_v2(stream: usize) -> i32 {
    call_on(stream, |card| {
        require(stream != 0 && card.capture.is_none())?;
        card.capture = Some(Capture { stream, thread: thread::current().id(), tasks: Some(Vec::new()) });
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuStreamEndCapture(stream: usize, graph: Out<'_, usize>) -> i32 {
    graph.write(0);
    call_while_capturing(|card| {
        let capture = card.capture.take_if(|capture| capture.stream == stream).ok_or(ILLEGAL_STATE)?;
        capture.tasks.map(|tasks| keep(card, graph, tasks)).ok_or(CAPTURE_INVALIDATED)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphInstantiateWithFlags(executable: Out<'_, usize>, graph: usize) -> i32 {
    call(|card| find(card, graph).map(|tasks| keep(card, executable, tasks)))
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphLaunch(executable: usize, stream: usize) -> i32 {
    call_on(stream, |card| {
        let tasks = find(card, executable)?;
        card.counts.replay();
        tasks.into_iter().for_each(|task| card.launch(stream, task));
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn cuGraphDestroy(graph: usize) -> i32 {
    call(|card| find(card, graph).map(|_| card.graphs[graph - 1] = None))
}

#[unsafe(no_mangle)]
extern "C" fn cuGraphExecDestroy(executable: usize) -> i32 {
    cuGraphDestroy(executable)
}
