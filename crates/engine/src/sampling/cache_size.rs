//! How large a KV cache is made.

use super::group::{PASS_LOGITS, PASS_TOKENS};
use super::request::Request;
use crate::executor::Executor;
use crate::{Error, Result};

/// What counts as free on a device that does not say.
const ASSUMED_FREE_BYTES: usize = 4 << 30;
/// Part of the margin, for a GPU's libraries and for kernels that are yet to be loaded.
const LIBRARY_BYTES: usize = 256 << 20;

/// Room in a cache.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) struct CacheSize {
    /// One for each token's keys and values.
    pub rows: usize,
    /// One for each prompt's and each completion's recurrent state.
    pub states: usize,
}

impl CacheSize {
    /// What a request holds while it runs.
    pub fn of(Request { prompt, sampling, .. }: &Request) -> Self {
        let rows = prompt.count.saturating_mul(sampling.max_completion_length);
        Self { rows: rows.saturating_add(prompt.tokens.len()), states: prompt.count.saturating_add(1) }
    }

    fn bytes(self, executor: &dyn Executor) -> usize {
        let states = self.states.saturating_mul(executor.cache_bytes_per_sequence());
        self.rows.saturating_mul(executor.cache_bytes_per_token()).saturating_add(states)
    }
}

/// The memory that a cache may take.
#[derive(Debug, Clone, Copy)]
pub(crate) struct CacheBudget {
    /// `--cache-memory`, in MiB.
    pub given: Option<usize>,
    /// The most bytes that are taken unasked, unless one prompt needs more.
    pub limit: Option<u64>,
    /// Whether the memory is a GPU's. A host's is shared with every other program.
    pub is_gpu: bool,
}

impl CacheBudget {
    /// Room for all of `needs` if the budget allows, and never less than for any one.
    pub fn size_for(self, executor: &dyn Executor, needs: &[CacheSize]) -> Result<CacheSize> {
        let fold = |join: fn(usize, usize) -> usize| {
            needs.iter().fold(CacheSize::default(), |size, need| CacheSize {
                rows: join(size.rows, need.rows),
                states: join(size.states, need.states),
            })
        };
        self.size_between(executor, fold(usize::max), fold(usize::saturating_add))
    }

    /// As near to `most` as the budget allows.
    pub fn size_between(
        self,
        executor: &dyn Executor,
        least: CacheSize,
        most: CacheSize,
    ) -> Result<CacheSize> {
        let needed = least.bytes(executor);
        let budget = self.given.map_or_else(
            || {
                let free = executor.free_bytes().map(|bytes| bytes as usize);
                self.share(free, margin(executor), needed)
            },
            |mebibytes| mebibytes << 20,
        );
        let Some(spare) = budget.checked_sub(needed) else {
            let remedy = match self.given {
                Some(_) => "raise this,".to_owned(),
                None => format!("{} MiB can be spared; if there is more, say so here,", budget >> 20),
            };
            let cause = format!(
                "one prompt and its completions need {} MiB; {remedy} or lower --max-completion-length",
                needed.div_ceil(1 << 20)
            );
            return Err(Error::Option { option: "cache-memory", cause });
        };
        // States get half of the rest, and whatever the rows do not want.
        let more = CacheSize { rows: most.rows - least.rows, states: most.states - least.states };
        let [row_bytes, state_bytes] =
            [executor.cache_bytes_per_token(), executor.cache_bytes_per_sequence()];
        let for_states = (spare / 2).max(spare.saturating_sub(more.rows.saturating_mul(row_bytes)));
        let states =
            for_states.checked_div(state_bytes).map_or(more.states, |fitting| fitting.min(more.states));
        let for_rows = spare - states * state_bytes;
        let rows = for_rows.checked_div(row_bytes).map_or(more.rows, |fitting| fitting.min(more.rows));
        Ok(CacheSize { rows: (least.rows + rows).max(1), states: least.states + states })
    }

    /// The part of the `free` bytes that is taken when none was given.
    fn share(self, free: Option<usize>, margin: usize, needed: usize) -> usize {
        let (is_known, free) = (free.is_some(), free.unwrap_or(ASSUMED_FREE_BYTES));
        // The margin is for the largest pass there can be, and would leave a small device nothing.
        let room = free.saturating_sub(margin + free / 32).max(free / 2);
        let usual = if self.is_gpu && is_known { room } else { free / 4 };
        self.limit.map_or(usual, |limit| usual.min(limit as usize)).max(needed.min(room))
    }
}

/// The largest pass's activations, logits and decoded weight. Each value counts as f32, which leaves the pool slack.
fn margin(executor: &dyn Executor) -> usize {
    let (config, footprint) = (executor.config(), executor.config().footprint());
    let token = footprint.kept.iter().max().unwrap_or(&0) + footprint.passing;
    let weight = footprint.products.iter().map(|[outputs, inputs]| outputs * inputs).max().unwrap_or(0);
    4 * (PASS_TOKENS * token + 2 * PASS_LOGITS * config.vocabulary + weight) + LIBRARY_BYTES
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_gives_what_is_free_and_a_host_a_quarter_unless_one_prompt_needs_more() {
        let share = |is_gpu, limit, free, needed| {
            CacheBudget { given: None, limit, is_gpu }.share(free, 1000, needed)
        };
        assert_eq!(share(true, None, Some(32_000), 10), 30_000);
        assert_eq!(share(true, None, Some(1200), 10), 600);
        assert_eq!(share(true, Some(500), Some(32_000), 10), 500);
        assert_eq!(share(true, Some(500), Some(32_000), 700), 700);
        assert_eq!(share(true, None, None, 10), 1 << 30);
        assert_eq!(share(false, None, Some(32_000), 10), 8000);
        assert_eq!(share(false, None, Some(32_000), 9000), 9000);
        assert_eq!(share(false, None, Some(32_000), 31_000), 30_000);
    }
}
