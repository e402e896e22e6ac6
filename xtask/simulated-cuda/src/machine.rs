//! Runs a kernel. Each warp runs alone as far as the next barrier, so a missing one gives wrong results.

use std::array::from_fn;
use std::collections::BTreeMap;

use crate::memory::{Global, Memory, POISON, bits};
use crate::parse::{Instruction, Kernel, Operation};
use crate::types::Type;
use crate::{Fault, Lanes};

struct Warp {
    first_thread: usize,
    registers: Vec<Lanes>,
    /// The lanes that stand at each instruction.
    places: BTreeMap<usize, u32>,
}

fn lanes(mask: u32) -> impl Iterator<Item = usize> {
    (0..32).filter(move |lane| mask >> lane & 1 == 1)
}

fn coordinates(index: usize, [x, y, _]: [usize; 3]) -> [usize; 3] {
    [index % x, index / x % y, index / x / y]
}

pub fn launch(
    kernel: &Kernel,
    [grid, block]: [[usize; 3]; 2],
    shared_bytes: usize,
    parameters: Vec<u8>,
    global: &mut Global,
) -> Result<(), Fault> {
    let threads: usize = block.iter().product();
    let mut registers = vec![[u64::MAX; 32]; kernel.registers.len()];
    kernel.constants.iter().for_each(|(register, value)| registers[*register] = [*value; 32]);
    let warp = |first_thread| Warp { first_thread, registers: registers.clone(), places: BTreeMap::new() };
    let mut warps: Vec<_> = (0..threads).step_by(32).map(warp).collect();
    let local = vec![vec![POISON; kernel.local_bytes]; threads];
    let mut memory = Memory { global, parameters, shared: vec![POISON; shared_bytes], local };

    for index in 0..grid.iter().product() {
        memory.shared.fill(POISON);
        for warp in &mut warps {
            let count = (threads - warp.first_thread).min(32);
            for lane in 0..count {
                let special =
                    [coordinates(warp.first_thread + lane, block), block, coordinates(index, grid), grid];
                let values = special.into_iter().flatten().chain([lane]);
                warp.registers
                    .iter_mut()
                    .zip(values)
                    .for_each(|(register, value)| register[lane] = value as u64);
            }
            warp.places.insert(0, u32::MAX >> (32 - count));
        }
        while warps.iter().any(|warp| !warp.places.is_empty()) {
            warps.iter_mut().try_for_each(|warp| warp.run_to_barrier(kernel, &mut memory))?;
        }
    }
    Ok(())
}

impl Warp {
    fn run_to_barrier(&mut self, kernel: &Kernel, memory: &mut Memory<'_>) -> Result<(), Fault> {
        let waits = |place: usize| {
            matches!(kernel.instructions[place].operation, Operation::Barrier | Operation::Collective(_))
        };
        while !self.places.is_empty() {
            // The lanes that are furthest behind go first, so that those that parted meet again.
            let together = self.places.len() == 1;
            let start = self.places.keys().copied().find(|place| together || !waits(*place));
            let mut place =
                start.ok_or_else(|| format!("{}: a warp's lanes wait at different places", kernel.name))?;
            let mask = self.places.remove(&place).unwrap_or_default();
            loop {
                let instruction = &kernel.instructions[place];
                let active = self.guarded(instruction, mask);
                place += 1;
                match &instruction.operation {
                    Operation::Branch(label) => {
                        self.send(kernel.labels[label], active);
                        break self.send(place, mask & !active);
                    }
                    Operation::Exit => break self.send(place, mask & !active),
                    Operation::Barrier => {
                        self.send(place, mask);
                        return Ok(());
                    }
                    _ if active == 0 => {}
                    _ => self
                        .execute(instruction, active, memory)
                        .map_err(|cause| format!("{}: `{}`: {cause}", kernel.name, instruction.text))?,
                }
                if !together && (waits(place) || self.places.contains_key(&place)) {
                    break self.send(place, mask);
                }
            }
        }
        Ok(())
    }

    fn send(&mut self, place: usize, mask: u32) {
        if mask != 0 {
            *self.places.entry(place).or_default() |= mask;
        }
    }

    fn guarded(&self, instruction: &Instruction, mask: u32) -> u32 {
        let Some((predicate, wanted)) = instruction.guard else { return mask };
        lanes(mask)
            .filter(|lane| (self.registers[predicate][*lane] & 1 == 1) == wanted)
            .map(|lane| 1 << lane)
            .sum()
    }

    fn write(&mut self, register: usize, values: Lanes, mask: u32) {
        if mask == u32::MAX {
            self.registers[register] = values;
        } else {
            lanes(mask).for_each(|lane| self.registers[register][lane] = values[lane]);
        }
    }

    fn execute(
        &mut self,
        instruction: &Instruction,
        mask: u32,
        memory: &mut Memory<'_>,
    ) -> Result<(), Fault> {
        let operands = &instruction.operands;
        match &instruction.operation {
            Operation::Compute(compute) => {
                let sources =
                    from_fn(|index| &self.registers[operands.get(index + 1).map_or(0, |operand| operand[0])]);
                self.write(operands[0][0], compute(sources), mask);
            }
            Operation::Pack(width) => {
                let part = |register: &usize, lane: usize| {
                    Type::Unsigned(*width).cut(self.registers[*register][lane])
                };
                let joined = from_fn(|lane| {
                    operands[1].iter().rev().fold(0, |bits, it| bits << width | part(it, lane))
                });
                self.write(operands[0][0], joined, mask);
            }
            Operation::Unpack(width) => {
                let whole = self.registers[operands[1][0]];
                (0..).zip(&operands[0]).for_each(|(index, part)| {
                    self.write(*part, whole.map(|bits| bits >> (index * width)), mask)
                });
            }
            Operation::Load(space, kind) | Operation::Store(space, kind) => {
                let stores = matches!(instruction.operation, Operation::Store(..));
                let (address, values) =
                    if stores { (&operands[0], &operands[1]) } else { (&operands[1], &operands[0]) };
                let size = kind.bits() as usize / 8;
                for lane in lanes(mask) {
                    let address =
                        self.registers[address[0]][lane].wrapping_add(self.registers[address[1]][lane]);
                    let bytes =
                        memory.bytes(*space, address, size * values.len(), self.first_thread + lane)?;
                    for (register, bytes) in values.iter().zip(bytes.chunks_mut(size)) {
                        let value = &mut self.registers[*register][lane];
                        match stores {
                            true => bytes.copy_from_slice(&value.to_le_bytes()[..size]),
                            false => *value = kind.integer(bits(bytes)) as u64,
                        }
                    }
                }
            }
            Operation::Collective(_) if mask != u32::MAX => return Err("only part of the warp came".into()),
            Operation::Collective(collective) => collective.execute(operands, &mut self.registers, memory)?,
            Operation::Branch(_) | Operation::Barrier | Operation::Exit => unreachable!("the caller steers"),
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs `body` on one warp, with `%rd1` at each lane's own word, and returns the words.
    fn run(body: &str) -> Result<Vec<u64>, Fault> {
        let start = "ld.param.u64 %rd0, [out]; mul.wide.u32 %rd2, %tid.x, 4; add.s64 %rd1, %rd0, %rd2;";
        let kernel = Kernel::parse(&format!(".entry test(.param .u64 out) {{ {start} {body} ret; }}"))?;
        let mut global = Global::new();
        let out = global.allocate(128);
        launch(&kernel, [[1; 3], [32, 1, 1]], 0, out.to_le_bytes().into(), &mut global)?;
        Ok(global.bytes(out, 128).unwrap().chunks(4).map(bits).collect())
    }

    #[test]
    fn lanes_that_part_meet_again_for_a_shuffle() {
        let words = run(
            "mov.u32 %r1, 0; $again: add.s32 %r1, %r1, 1; setp.le.u32 %p1, %r1, %tid.x; @%p1 bra $again; \
                         shfl.sync.bfly.b32 %r2|%p2, %r1, 1, 31, -1; st.global.u32 [%rd1], %r2;",
        );
        assert_eq!(words.unwrap()[..4], [2, 1, 4, 3]);
    }

    #[test]
    fn refuses_what_a_card_would_and_what_it_does_not_know() {
        assert!(run("st.global.v2.u32 [%rd1], {%r1, %r1};").unwrap_err().contains("misaligned"));
        assert!(run("st.global.u32 [%rd1+4], %r1;").unwrap_err().contains("illegal"));
        assert!(run("tanh.approx.f32 %f1, %f1;").unwrap_err().contains("not simulated"));
    }
}
