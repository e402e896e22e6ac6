//! Launch geometry, and sums across the units of a cube.

use cubecl::prelude::*;

/// The units of a cube, for kernels that do not work in tiles. Every device allows this many.
pub const UNITS: usize = 256;

/// Stands for minus infinity, which not every GPU compiler can spell.
pub(super) const LOWEST: f32 = -1e30;

/// At least `count` cubes, within the limit that wgpu puts on each axis. Kernels skip the excess.
pub fn cubes(count: usize) -> CubeCount {
    let height = count.div_ceil(usize::from(u16::MAX)).max(1);
    CubeCount::Static(count.div_ceil(height).max(1) as u32, height as u32, 1)
}

/// Cubes of [`UNITS`], with a unit for each of `count` items.
pub fn units(count: usize) -> (CubeCount, CubeDim) {
    (cubes(count.div_ceil(UNITS)), CubeDim::new_1d(UNITS as u32))
}

/// How many neighbouring units are sure to share a plane, and so can exchange values by shuffles.
pub fn lanes<R: Runtime>(client: &ComputeClient<R>) -> usize {
    client.properties().hardware.plane_size_min.clamp(4, 32) as usize
}

/// The sum over each group of `lanes` neighbouring units, which must all call it.
#[cube]
pub fn lanes_sum(value: f32, #[comptime] lanes: usize) -> f32 {
    let mut sum = value;
    #[unroll]
    for step in 0..comptime!(lanes.ilog2()) {
        sum += plane_shuffle_xor(sum, 1u32 << step);
    }
    sum
}

/// The largest value in each group of `lanes` neighbouring units, which must all call it.
#[cube]
pub fn lanes_max(value: f32, #[comptime] lanes: usize) -> f32 {
    let mut largest = value;
    #[unroll]
    for step in 0..comptime!(lanes.ilog2()) {
        largest = max(largest, plane_shuffle_xor(largest, 1u32 << step));
    }
    largest
}

/// Each group's `value`, visible to the whole cube of [`UNITS`].
#[cube]
fn share(value: f32, #[comptime] lanes: usize) -> SharedMemory<f32> {
    let mut shared = SharedMemory::<f32>::new(comptime!(UNITS / lanes));
    let unit = UNIT_POS as usize;
    if unit.is_multiple_of(lanes) {
        shared[unit / lanes] = value;
    }
    sync_cube();
    shared
}

#[cube]
pub(super) fn cube_sum(value: f32, #[comptime] lanes: usize) -> f32 {
    let sums = share(lanes_sum(value, lanes), lanes);
    let mut sum = 0f32;
    for group in 0..comptime!(UNITS / lanes) {
        sum += sums[group];
    }
    sum
}

#[cube]
pub(super) fn cube_max(value: f32, #[comptime] lanes: usize) -> f32 {
    let maxima = share(lanes_max(value, lanes), lanes);
    let mut largest = value;
    for group in 0..comptime!(UNITS / lanes) {
        largest = max(largest, maxima[group]);
    }
    largest
}

/// The sum of a vector's elements.
#[cube]
pub fn total<N: Size>(vector: Vector<f32, N>) -> f32 {
    let mut sum = 0f32;
    #[unroll]
    for index in 0..vector.size() {
        sum += vector[index];
    }
    sum
}

/// A vector as f32.
#[cube]
pub fn widen<E: Float, N: Size>(vector: Vector<E, N>) -> Vector<f32, N> {
    Vector::<f32, N>::cast_from(vector)
}

/// The hardware's exponential: two instructions, and good to a few units in the last place.
#[cube(fast_math = FastMath::ReducedPrecision | FastMath::NotNaN | FastMath::NotInf)]
pub(super) fn fast_exp(x: f32) -> f32 {
    f32::exp(x)
}
