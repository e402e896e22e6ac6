//! The commands, as the processes that `nproc_per_node` starts do them.

/// Lets this program serve as the processes that `nproc_per_node` starts, which are copies of it. Call it first in
/// `main`. In such a copy it never returns.
///
/// A program that torchrun, srun or mpiexec starts does not need it.
pub fn host_workers() {
    #[cfg(unix)]
    crate::processes::worker::host(|task, stop, events| {
        use crate::processes::Task;
        use crate::processes::worker::encode;

        match task {
            Task::Train { config, system_prompt } => {
                encode(&crate::Run::new(&config).with_stop(stop).train_on(&config, system_prompt, events)?)
            }
            Task::Bench(config) => encode(&super::bench::bench(&config, events)?),
            Task::Evaluate(config) => encode(&super::evaluate::evaluate(&config, events)?),
        }
    });
}
