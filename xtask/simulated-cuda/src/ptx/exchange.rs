//! The instructions in which the lanes that a mask names exchange registers.

use std::array::from_fn;

use super::types::{Opcode, Type};
use super::{Lanes, Operand, lanes, truths};
use crate::Fault;

#[derive(Clone, Copy)]
pub enum Exchange {
    /// `bar.warp.sync`.
    Wait,
    /// The lane to read, and whether it is in range, from a lane's own, its operand, and its segment's
    /// mask and bound.
    Shuffle(fn(i32, i32, i32, i32) -> (i32, bool)),
    /// A result from the lanes that said yes, and those that were asked.
    Vote(fn(u32, u32) -> u32),
    /// `match.any`.
    Match(Type),
    /// `redux.sync`.
    Reduce(Type, fn(i128, i128) -> i128),
}

impl Exchange {
    pub fn parse(opcode: &Opcode<'_>) -> Option<Self> {
        Some(match (opcode.name, &opcode.modifiers[..]) {
            ("bar", ["warp", "sync"]) => Self::Wait,
            ("shfl", ["sync", mode, _]) => Self::Shuffle(match *mode {
                "up" => |lane, step, _, bound| (lane - step, lane - step >= bound),
                "down" => |lane, step, _, bound| (lane + step, lane + step <= bound),
                "bfly" => |lane, step, _, bound| (lane ^ step, lane ^ step <= bound),
                _ => |lane, index, segment, bound| {
                    let source = lane & segment | index & !segment;
                    (source, source <= bound)
                },
            }),
            ("vote", ["sync", mode, _]) => Self::Vote(match *mode {
                "all" => |yes, asked| (yes == asked).into(),
                "any" => |yes, _| (yes != 0).into(),
                "uni" => |yes, asked| (yes == 0 || yes == asked).into(),
                _ => |yes, _| yes,
            }),
            ("match", ["any", "sync", _]) => Self::Match(*opcode.types.last()?),
            ("redux", ["sync", operation, _]) => {
                Self::Reduce(*opcode.types.last()?, super::arithmetic::reduction(operation)?)
            }
            _ => return None,
        })
    }

    /// The results. `here` are the lanes that came, and `living` those that have not exited.
    pub fn execute(
        self,
        operands: &[Operand],
        registers: &[Lanes],
        [here, living]: [u32; 2],
    ) -> Result<[Lanes; 2], Fault> {
        let operand = |index: usize| &registers[operands[index][0]];
        let members = operand(operands.len() - 1).map(|mask| mask as u32 & living);
        if lanes(here).any(|lane| members[lane] & !here != 0 || members[lane] >> lane & 1 == 0) {
            return Err("the lanes that came are not those of the mask".into());
        }
        let those = |lane: usize, holds: &dyn Fn(usize) -> bool| -> u32 {
            lanes(members[lane]).filter(|other| holds(*other)).map(|other| 1 << other).sum()
        };
        let result = match self {
            Self::Wait => [0; 32],
            Self::Shuffle(source) => {
                let sources: [_; 32] = from_fn(|lane| {
                    let [step, limits] = [2, 3].map(|index| operand(index)[lane] as i32);
                    let (own, segment) = (lane as i32, limits >> 8 & 31);
                    let (from, valid) =
                        source(own, step & 31, segment, own & segment | limits & 31 & !segment);
                    (if valid { from as usize } else { lane }, valid)
                });
                // What an absent lane gives is undefined.
                let moved =
                    sources.map(|(from, _)| if here >> from & 1 == 1 { operand(1)[from] } else { !0 });
                return Ok([moved, sources.map(|(_, valid)| valid.into())]);
            }
            Self::Vote(decide) => {
                let yes = truths(operand(1));
                members.map(|asked| decide(yes & asked, asked).into())
            }
            Self::Match(kind) => {
                let values = operand(1).map(|bits| kind.cut(bits));
                from_fn(|lane| those(lane, &|other| values[other] == values[lane]).into())
            }
            Self::Reduce(kind, join) => members.map(|members| {
                lanes(members).map(|lane| kind.integer(operand(1)[lane])).reduce(join).unwrap_or(0) as u64
            }),
        };
        Ok([result, [0; 32]])
    }
}
