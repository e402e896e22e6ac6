//! Batched generation. Each prompt is read once for its whole group; finished completions leave the
//! batch, and waiting prompts join as the cache has room.

mod cache_size;
mod group;
mod options;
mod request;
mod rows;
mod scheduler;

use crate::executor::Executor;
use crate::{Error, Result};
pub(crate) use cache_size::{CacheBudget, CacheSize};
pub use options::Sampling;
pub use request::{Finish, Generated, Progress, Prompt, Request, Token};
pub use scheduler::Scheduler;

/// A scheduler that has each of `requests` under its index, and as much of a cache as they need and `budget` allows.
pub(crate) fn schedule<'a>(
    executor: &'a dyn Executor,
    budget: CacheBudget,
    requests: Vec<Request>,
) -> Result<Scheduler<'a>> {
    requests.iter().try_for_each(|request| request.validate(executor.vocabulary(request.adapter)))?;
    let needs: Vec<_> =
        requests.iter().map(|request| CacheSize::of(request, executor.config().window())).collect();
    let mut scheduler = Scheduler::new(executor, budget.size_for(executor, &needs)?)?;
    for (id, request) in (0..).zip(requests).filter(|(_, request)| request.prompt.count > 0) {
        scheduler.submit(id, request)?;
    }
    Ok(scheduler)
}

/// Runs a scheduler until each of `prompts` is complete.
pub(crate) fn complete(
    (executor, budget): (&dyn Executor, CacheBudget),
    prompts: &[Prompt],
    sampling: &Sampling,
    stop_tokens: &[u32],
    on_token: &mut dyn FnMut(usize, usize, u32),
) -> Result<Vec<Vec<Generated>>> {
    sampling.validate()?;
    if !sampling.stop_strings.is_empty() {
        let cause = "an engine has no tokenizer; sample with a `Trainer`".into();
        return Err(Error::Option { option: "stop-strings", cause });
    }
    let request = |prompt: &Prompt| Request::new(prompt.clone(), sampling.clone(), stop_tokens.to_vec());
    let mut scheduler = schedule(executor, budget, prompts.iter().map(request).collect())?;

    let unbegun = Generated { tokens: Vec::new(), log_probs: Vec::new(), finish: Finish::Length };
    let mut groups: Vec<_> = prompts.iter().map(|prompt| vec![unbegun.clone(); prompt.count]).collect();
    while !scheduler.is_idle() {
        for (id, progress) in scheduler.step()? {
            match progress {
                Progress::Drew { completion, token, finish } => {
                    on_token(id as usize, completion, token.id);
                    let generated = &mut groups[id as usize][completion];
                    generated.tokens.push(token.id);
                    generated.log_probs.push(token.log_prob);
                    generated.finish = finish.unwrap_or(generated.finish);
                }
                Progress::NotFinite => return Err(Error::NotFinite),
                Progress::Scored(_) => unreachable!("no request asked for that"),
            }
        }
    }
    Ok(groups)
}
