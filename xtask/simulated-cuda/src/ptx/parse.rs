//! PTX text to instructions. Constants and special registers become registers too.

use std::collections::HashMap;

use super::Operand;
use super::arithmetic::{self, Lanewise};
use super::collective::Collective;
use super::exchange::Exchange;
use super::transfer::Transfer;
use super::types::{Opcode, Type};
use crate::Fault;
use crate::settings::SETTINGS;

/// The first registers of every kernel.
const SPECIAL: &str = "%ctaid.x %ctaid.y %ctaid.z %tid.x %tid.y %tid.z %ntid.x %ntid.y %ntid.z \
                       %nctaid.x %nctaid.y %nctaid.z %laneid %warpid %lanemask_lt";

pub enum Operation {
    /// With its target and its sources.
    Compute(Lanewise, [usize; 5]),
    /// Joins registers of this many bits into one, or splits one into them.
    Pack(u32),
    Unpack(u32),
    Transfer(Transfer),
    ActiveMask,
    Collective(Collective),
    Exchange(Exchange),
    Branch(usize),
    /// With `bar.red`, a result from how many threads said yes and how many came.
    Barrier(Option<fn(u32, u32) -> u32>),
    Trap,
    Exit,
}

impl Operation {
    /// Whether lanes must meet here.
    pub fn waits(&self) -> bool {
        matches!(self, Self::Barrier(_) | Self::Collective(_) | Self::Exchange(_))
    }
}

pub struct Instruction {
    pub text: String,
    /// A predicate, and the value that it must have.
    pub guard: Option<(usize, bool)>,
    pub operation: Operation,
    pub operands: Vec<Operand>,
}

#[derive(Default)]
pub struct Kernel {
    pub name: String,
    /// Each parameter's offset and size.
    pub parameters: Vec<(usize, usize)>,
    pub local_bytes: usize,
    /// Of static shared memory. The dynamic part follows it.
    pub shared_bytes: usize,
    /// From `__launch_bounds__`.
    pub most_threads: Option<usize>,
    pub instructions: Vec<Instruction>,
    pub registers: usize,
    pub constants: Vec<(usize, u64)>,
}

/// What the kernels of a module can name.
#[derive(Default)]
pub struct Scope<'a> {
    /// The addresses of its global and constant variables.
    pub addresses: HashMap<String, u64>,
    pub shared: Vec<Variable<'a>>,
}

#[derive(Default)]
struct Parser<'a> {
    kernel: Kernel,
    registers: HashMap<&'a str, usize>,
    symbols: HashMap<String, u64>,
    labels: HashMap<&'a str, usize>,
    /// Each branch's place and label.
    branches: Vec<(usize, &'a str)>,
}

/// A declaration such as `.param .align 8 .b8 info[48]`.
pub struct Variable<'a> {
    pub name: &'a str,
    pub element: usize,
    /// Zero for dynamic shared memory.
    pub bytes: usize,
    alignment: usize,
}

impl<'a> Variable<'a> {
    pub fn parse(declaration: &'a str) -> Option<Self> {
        let words: Vec<_> = declaration.split_whitespace().collect();
        let element = words.iter().find_map(|word| Type::parse(word.strip_prefix('.')?))?.bits() as usize / 8;
        let Some((name, count)) = words.last()?.trim_end_matches(']').split_once('[') else {
            return Some(Self { name: words.last()?, element, bytes: element, alignment: element });
        };
        let alignment = words.iter().skip_while(|word| **word != ".align").nth(1);
        let alignment = alignment.map_or(Some(element), |bytes| bytes.parse().ok())?;
        Some(Self { name, element, bytes: element * count.parse().unwrap_or(0), alignment })
    }

    /// Its offset in a space that so far ends at `end`.
    fn place(&self, end: &mut usize) -> usize {
        let offset = end.next_multiple_of(self.alignment);
        *end = offset + self.bytes;
        offset
    }
}

pub fn constant(text: &str) -> Option<u64> {
    let text = text.trim_end_matches('U');
    match text.split_at_checked(2) {
        Some(("0f" | "0F" | "0d" | "0D" | "0x" | "0X", digits)) => u64::from_str_radix(digits, 16).ok(),
        _ => text.parse::<i128>().ok().map(|value| value as u64),
    }
}

impl Kernel {
    /// `text` starts inside the parameters' brackets.
    pub fn parse(name: &str, text: &str, scope: &Scope<'_>) -> Result<Self, Fault> {
        let (parameters, rest) = text.split_once(')').ok_or("the parameters do not end")?;
        let (limits, body) = rest.split_once('{').ok_or("there is no body")?;

        let mut parser = Parser { symbols: scope.addresses.clone(), ..Parser::default() };
        let Parser { kernel, registers, symbols, .. } = &mut parser;
        kernel.name = name.into();
        registers.extend(SPECIAL.split_whitespace().zip(0..));
        symbols.insert("WARP_SZ".into(), 32);
        kernel.most_threads = limits.split_once(".maxntid").map(|(_, sides)| {
            sides
                .split([',', ' '])
                .filter(|it| !it.is_empty())
                .map_while(|it| it.parse::<usize>().ok())
                .product()
        });
        let mut end = 0;
        for parameter in parameters.split(',').filter_map(Variable::parse) {
            let offset = parameter.place(&mut end);
            symbols.insert(parameter.name.into(), offset as u64);
            kernel.parameters.push((offset, parameter.bytes));
        }
        let own = body.split(';').map(str::trim).filter(|statement| statement.starts_with(".shared"));
        let own: Vec<_> = own.filter_map(Variable::parse).collect();
        let mut shared: Vec<_> =
            own.iter().chain(&scope.shared).filter(|it| body.contains(it.name)).collect();
        shared.sort_by_key(|variable| variable.bytes == 0);
        for variable in shared {
            symbols.insert(variable.name.into(), variable.place(&mut kernel.shared_bytes) as u64);
        }
        for statement in body.split(';') {
            parser
                .statement(statement)
                .map_err(|cause| format!("{name}: `{}`: {cause}", statement.trim()))?;
        }
        let Parser { mut kernel, registers, labels, branches, .. } = parser;
        for (place, label) in branches {
            let target = labels.get(label).ok_or_else(|| format!("{name}: there is no label `{label}`"))?;
            kernel.instructions[place].operation = Operation::Branch(*target);
        }
        Ok(Self { registers: registers.len(), ..kernel })
    }
}

impl<'a> Parser<'a> {
    fn statement(&mut self, statement: &'a str) -> Result<(), Fault> {
        let text = statement.trim_start_matches(['{', '}', ' ', '\t']);
        let (first, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        if let Some(label) = first.strip_suffix(':') {
            self.labels.insert(label, self.kernel.instructions.len());
            return self.statement(rest);
        }
        match first {
            "" | ".reg" | ".pragma" | ".shared" => {}
            ".local" => {
                let variable = Variable::parse(text).ok_or("a malformed variable")?;
                self.symbols
                    .insert(variable.name.into(), variable.place(&mut self.kernel.local_bytes) as u64);
            }
            _ if SETTINGS.skip.as_ref().is_some_and(|skipped| first.starts_with(skipped)) => {}
            _ if first.starts_with('@') => {
                let guard = (self.register(first.trim_start_matches(['@', '!']))?, !first.starts_with("@!"));
                self.instruction(rest.trim(), Some(guard))?;
            }
            _ => self.instruction(text, None)?,
        }
        Ok(())
    }

    fn instruction(&mut self, text: &'a str, guard: Option<(usize, bool)>) -> Result<(), Fault> {
        let (opcode, rest) = text.split_once(char::is_whitespace).unwrap_or((text, ""));
        let opcode = Opcode::parse(opcode);
        // Every write is seen at once, so these have nothing to do.
        if matches!(opcode.name, "membar" | "fence" | "prefetch") {
            return Ok(());
        }
        let mut operands = if opcode.name == "bra" { Vec::new() } else { self.operands(rest)? };
        if opcode.name == "red" {
            operands.insert(0, vec![self.register("_")?]);
        }
        let kind = opcode.types.last().copied().ok_or("it has no type");
        let operation = match opcode.name {
            "bra" => {
                self.branches.push((self.kernel.instructions.len(), rest.trim()));
                Operation::Branch(0)
            }
            "ret" | "exit" => Operation::Exit,
            "trap" => Operation::Trap,
            "bar" | "barrier" if opcode.has("sync") && !opcode.has("warp") => Operation::Barrier(None),
            "bar" | "barrier" if opcode.has("red") => Operation::Barrier(Some(match () {
                _ if opcode.has("and") => |yes, all| (yes == all).into(),
                _ if opcode.has("or") => |yes, _| (yes > 0).into(),
                _ => |yes, _| yes,
            })),
            "activemask" => Operation::ActiveMask,
            "mov" if operands[1].len() > 1 => Operation::Pack(kind?.bits() / operands[1].len() as u32),
            "mov" if operands[0].len() > 1 => Operation::Unpack(kind?.bits() / operands[0].len() as u32),
            _ => (Collective::parse(&opcode).map(Operation::Collective))
                .or_else(|| Exchange::parse(&opcode).map(Operation::Exchange))
                .or_else(|| Transfer::parse(&opcode).map(Operation::Transfer))
                .or_else(|| {
                    let registers = std::array::from_fn(|index| operands.get(index).map_or(0, |it| it[0]));
                    // `setp` can have a second result, which is not simulated.
                    let compute = arithmetic::parse(&opcode).filter(|_| operands[0].len() == 1)?;
                    Some(Operation::Compute(compute, registers))
                })
                .ok_or("this instruction is not simulated")?,
        };
        self.kernel.instructions.push(Instruction { text: text.into(), guard, operation, operands });
        Ok(())
    }

    fn operands(&mut self, text: &'a str) -> Result<Vec<Operand>, Fault> {
        let (mut operands, mut rest) = (Vec::new(), text.trim());
        while !rest.is_empty() {
            let end = if rest.starts_with('{') { rest.find('}').map(|end| end + 1) } else { rest.find(',') };
            let (operand, after) = rest.split_at(end.unwrap_or(rest.len()));
            let mut names: Vec<_> =
                operand.trim().trim_matches(['{', '}', '[', ']']).split([',', '+', '|']).collect();
            if operand.starts_with('[') && names.len() == 1 {
                names.push("0");
            }
            operands
                .push(names.into_iter().map(|name| self.register(name.trim())).collect::<Result<_, _>>()?);
            rest = after.trim_start_matches([',', ' ', '\t']);
        }
        Ok(operands)
    }

    fn register(&mut self, name: &'a str) -> Result<usize, Fault> {
        if let Some(index) = self.registers.get(name) {
            return Ok(*index);
        }
        let value = self.symbols.get(name).copied().or_else(|| constant(name));
        if value.is_none() && (name.contains(['.', '!', '$']) || name.starts_with("%lanemask")) {
            return Err(format!("`{name}` is not simulated"));
        }
        let index = self.registers.len();
        self.registers.insert(name, index);
        self.kernel.constants.extend(value.map(|value| (index, value)));
        Ok(index)
    }
}
