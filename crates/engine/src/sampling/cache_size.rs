//! How large a KV cache is made.

use models::Window;

use super::group::{PASS_LOGITS, PASS_TOKENS, held};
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
    /// The same in the layers that have a window, where a long sequence takes fewer.
    pub window_rows: usize,
    /// One for each prompt's and each completion's recurrent state.
    pub states: usize,
}

impl CacheSize {
    /// What a request holds while it runs.
    pub fn of(Request { prompt, sampling, .. }: &Request, window: Option<Window>) -> Self {
        let lengths = [prompt.tokens.len(), sampling.max_completion_length];
        let [rows, window_rows] = [lengths, held(lengths, window)]
            .map(|[shared, each]| prompt.count.saturating_mul(each).saturating_add(shared));
        Self { rows, window_rows, states: prompt.count.saturating_add(1) }
    }

    fn bytes(self, executor: &dyn Executor) -> usize {
        let states = self.states.saturating_mul(executor.cache_bytes_per_sequence());
        let [whole, windowed] = executor.cache_bytes_per_token();
        let rows = self.rows.saturating_mul(whole).saturating_add(self.window_rows.saturating_mul(windowed));
        rows.saturating_add(states)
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
                window_rows: join(size.window_rows, need.window_rows),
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
        let row_bytes = CacheSize { states: least.states, ..most }.bytes(executor) - needed;
        let for_states = (spare / 2).max(spare.saturating_sub(row_bytes));
        let fitting = for_states.checked_div(executor.cache_bytes_per_sequence()).unwrap_or(usize::MAX);
        let states = least.states.saturating_add(fitting).min(most.states);
        // Both kinds of layer get as many rows, as far as their bounds allow.
        let with_rows = |rows: usize| CacheSize {
            rows: rows.clamp(least.rows, most.rows).max(1),
            window_rows: rows.clamp(least.window_rows, most.window_rows).max(1),
            states,
        };
        let try_bit = |rows: usize, bit: u32| {
            if with_rows(rows | 1 << bit).bytes(executor) <= budget { rows | 1 << bit } else { rows }
        };
        Ok(with_rows((0..usize::BITS).rev().fold(0, try_bit)))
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
