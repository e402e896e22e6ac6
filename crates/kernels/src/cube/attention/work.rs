//! The entries of attention's lists, as a cube reads them.

use cubecl::prelude::*;

use super::tile_sizes::TileSizes;
use crate::cube::tile::Run;

/// A run of queries from one span.
#[derive(CubeType)]
pub(super) struct Queries {
    pub first: usize,
    pub count: usize,
    /// The first query's position in its sequence.
    pub position: usize,
    prefix_start: usize,
    prefix_len: usize,
    keys_start: usize,
}

#[cube]
impl Queries {
    pub fn read(list: &Array<u32>, index: usize) -> Queries {
        let at = 6 * index;
        Queries {
            first: list[at] as usize,
            count: list[at + 1] as usize,
            position: list[at + 2] as usize,
            prefix_start: list[at + 3] as usize,
            prefix_len: list[at + 4] as usize,
            keys_start: list[at + 5] as usize,
        }
    }

    /// The position of the first tile of keys that any of them sees.
    pub fn first_seen(&self, #[comptime] sizes: TileSizes) -> usize {
        let window = comptime!(sizes.heads.window.unwrap_or(0));
        let mut first = 0usize;
        if comptime!(window > 0) {
            first = (max(self.position + 1, window) - window) / sizes.columns * sizes.columns;
        }
        first
    }

    /// The rows of the keys from position `first` on.
    pub fn keys(&self, first: usize) -> Run {
        Run {
            first,
            last: self.position + self.count - 1,
            split: self.prefix_len,
            before: self.prefix_start,
            after: self.keys_start - self.prefix_len,
        }
    }
}

/// A run of keys from one span, and where its readers lie in the list.
#[derive(CubeType)]
pub(super) struct Keys {
    pub first: usize,
    pub end: usize,
    pub first_reader: usize,
    pub end_reader: usize,
}

#[cube]
impl Keys {
    pub fn read(list: &Array<u32>, index: usize) -> Keys {
        let at = 4 * index;
        Keys {
            first: list[at] as usize,
            end: list[at + 1] as usize,
            first_reader: list[at + 2] as usize,
            end_reader: list[at + 3] as usize,
        }
    }
}

/// Query rows that see a range of key rows, each as far as its own row.
#[derive(CubeType)]
pub(super) struct Reader {
    pub first: usize,
    pub end: usize,
    pub first_key: usize,
    pub end_key: usize,
}

#[cube]
impl Reader {
    pub fn read(list: &Array<u32>, index: usize) -> Reader {
        let at = 4 * index;
        Reader {
            first: list[at] as usize,
            end: list[at + 1] as usize,
            first_key: list[at + 2] as usize,
            end_key: list[at + 3] as usize,
        }
    }
}
