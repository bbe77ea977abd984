//! Reads a pickle as data alone. Nothing is imported or called: a call is only written down.
//!
//! Values refer to one another by number, so sharing copies nothing and nesting never recurses.
//! The crates for this format build trees, and refuse or drop what `torch.save` needs.

use std::collections::HashMap;

use trainer_base::limits::{PICKLE_OPERATIONS, WEIGHT_NAME_BYTES};

pub(super) type Id = usize;

pub(super) enum Value<'a> {
    None,
    Int(i64),
    Text(&'a [u8]),
    /// Data that has no bearing on weights, by what it is.
    Other(&'static str),
    /// A list or a tuple.
    List(Vec<Id>),
    /// Keys and values, in turn.
    Dict(Vec<Id>),
    /// A module, and a class or function in it.
    Global(Id, Id),
    Call(Box<Call>),
    /// What stands for an object that is stored outside the pickle.
    Persistent(Id),
}

pub(super) struct Call {
    pub callee: Id,
    pub arguments: Id,
    pub state: Option<Id>,
    /// What was put into it as into a dictionary.
    pub items: Vec<Id>,
}

pub(super) enum Flaw {
    CutShort,
    TooLong,
    /// At this byte.
    Broken(usize),
}

pub(super) struct Pickle<'a> {
    pub values: Vec<Value<'a>>,
    bytes: &'a [u8],
    /// How many bytes have been read.
    pub position: usize,
    operations: usize,
}

#[derive(Default)]
struct Machine {
    stack: Vec<Id>,
    marks: Vec<usize>,
    memo: HashMap<usize, Id>,
}

impl Machine {
    fn pop(&mut self, count: usize) -> Option<Vec<Id>> {
        Some(self.stack.split_off(self.stack.len().checked_sub(count)?))
    }

    fn pop_to_mark(&mut self) -> Option<Vec<Id>> {
        let count = self.stack.len().checked_sub(self.marks.pop()?)?;
        self.pop(count)
    }
}

impl<'a> Pickle<'a> {
    pub fn new(bytes: &'a [u8]) -> Self {
        Self { values: Vec::new(), bytes, position: 0, operations: 0 }
    }

    /// Reads the next pickle among the bytes, of protocol 2 to 5.
    pub fn load(&mut self) -> Result<Id, Flaw> {
        let mut machine = Machine::default();
        while self.operations < PICKLE_OPERATIONS {
            self.operations += 1;
            let start = self.position;
            match self.take(1).ok_or(Flaw::CutShort)?[0] {
                b'.' => return machine.stack.pop().ok_or(Flaw::Broken(start)),
                code if self.step(code, &mut machine).is_some() => {}
                _ if self.position > self.bytes.len() => return Err(Flaw::CutShort),
                _ => return Err(Flaw::Broken(start)),
            }
        }
        Err(Flaw::TooLong)
    }

    /// The names in comments are those of Python's `pickletools`.
    fn step(&mut self, code: u8, machine: &mut Machine) -> Option<()> {
        let value = match code {
            b'N' => Value::None,
            0x88 | 0x89 => Value::Other("a boolean"),
            b'K' => Value::Int(self.number(1)? as i64),
            b'M' => Value::Int(self.number(2)? as i64),
            b'J' => signed(self.take(4)?),
            0x8a => signed(self.counted(1)?),
            0x8b => signed(self.counted(4)?),
            b'G' => self.take(8).map(|_| Value::Other("a number"))?,
            // Python 2's strings, and Python 3's.
            b'U' | 0x8c => Value::Text(self.counted(1)?),
            b'T' | b'X' => Value::Text(self.counted(4)?),
            0x8d => Value::Text(self.counted(8)?),
            b'C' => self.counted(1).map(|_| Value::Other("bytes"))?,
            b'B' => self.counted(4).map(|_| Value::Other("bytes"))?,
            0x8e | 0x96 => self.counted(8).map(|_| Value::Other("bytes"))?,
            b')' | b']' => Value::List(Vec::new()),
            b't' | b'l' => Value::List(machine.pop_to_mark()?),
            0x85..=0x87 => Value::List(machine.pop(usize::from(code - 0x84))?),
            b'}' => Value::Dict(Vec::new()),
            0x8f => Value::Other("a set"),
            0x91 => machine.pop_to_mark().map(|_| Value::Other("a set"))?,
            b'c' => Value::Global(self.line()?, self.line()?),
            0x93 => machine.pop(2).map(|names| Value::Global(names[0], names[1]))?,
            // EXT1, EXT2 and EXT4.
            0x82..=0x84 => self.take(1 << (code - 0x82)).map(|_| Value::Other("a class"))?,
            // REDUCE, NEWOBJ and NEWOBJ_EX.
            b'R' | 0x81 => machine.pop(2).map(|parts| call(parts[0], parts[1]))?,
            0x92 => machine.pop(3).map(|parts| call(parts[0], parts[1]))?,
            // OBJ, for Python 2's old classes.
            b'o' => {
                let parts = machine.pop_to_mark()?;
                let (&callee, arguments) = parts.split_first()?;
                call(callee, self.add(Value::List(arguments.to_vec())))
            }
            b'Q' => Value::Persistent(machine.stack.pop()?),
            _ => return self.rearrange(code, machine),
        };
        machine.stack.push(self.add(value));
        Some(())
    }

    /// The operations that make no value.
    fn rearrange(&mut self, code: u8, machine: &mut Machine) -> Option<()> {
        match code {
            // PROTO, FRAME and READONLY_BUFFER.
            0x80 => _ = self.take(1)?,
            0x95 => _ = self.take(8)?,
            0x98 => {}
            b'(' => machine.marks.push(machine.stack.len()),
            b'0' => _ = machine.stack.pop()?,
            // POP_MARK and ADDITEMS.
            b'1' | 0x90 => _ = machine.pop_to_mark()?,
            b'q' => _ = machine.memo.insert(self.number(1)?, *machine.stack.last()?),
            b'r' => _ = machine.memo.insert(self.number(4)?, *machine.stack.last()?),
            0x94 => _ = machine.memo.insert(machine.memo.len(), *machine.stack.last()?),
            b'h' => machine.stack.push(*machine.memo.get(&self.number(1)?)?),
            b'j' => machine.stack.push(*machine.memo.get(&self.number(4)?)?),
            // APPEND and APPENDS.
            b'a' | b'e' => {
                let more = if code == b'a' { machine.pop(1) } else { machine.pop_to_mark() }?;
                if let Value::List(items) = &mut self.values[*machine.stack.last()?] {
                    items.extend(more);
                }
            }
            // SETITEM and SETITEMS.
            b's' | b'u' => {
                let more = if code == b's' { machine.pop(2) } else { machine.pop_to_mark() };
                let more = more.filter(|more| more.len() % 2 == 0)?;
                match &mut self.values[*machine.stack.last()?] {
                    Value::Dict(items) => items.extend(more),
                    Value::Call(call) => call.items.extend(more),
                    _ => return None,
                }
            }
            // BUILD.
            b'b' => {
                let state = machine.stack.pop()?;
                if let Value::Call(call) = &mut self.values[*machine.stack.last()?] {
                    call.state = Some(state);
                }
            }
            _ => return None,
        }
        Some(())
    }

    fn add(&mut self, value: Value<'a>) -> Id {
        self.values.push(value);
        self.values.len() - 1
    }

    /// A failure leaves `position` past the end.
    fn take(&mut self, count: usize) -> Option<&'a [u8]> {
        let start = self.position;
        self.position = start.saturating_add(count);
        self.bytes.get(start..self.position)
    }

    fn number(&mut self, width: usize) -> Option<usize> {
        Some(self.take(width)?.iter().rfold(0, |high, &byte| high << 8 | usize::from(byte)))
    }

    fn counted(&mut self, width: usize) -> Option<&'a [u8]> {
        let length = self.number(width)?;
        self.take(length)
    }

    fn line(&mut self) -> Option<Id> {
        let length = self.bytes[self.position..].iter().take_while(|&&byte| byte != b'\n').count();
        let line = self.take(length + 1)?;
        Some(self.add(Value::Text(&line[..length])))
    }

    /// Text that is short enough to be a name. One long text could be used a million times.
    pub fn name(&self, id: Id) -> Option<&'a str> {
        match self.values[id] {
            Value::Text(text) if text.len() <= WEIGHT_NAME_BYTES => str::from_utf8(text).ok(),
            _ => None,
        }
    }

    pub fn size(&self, id: Id) -> Option<usize> {
        let Value::Int(number) = self.values[id] else { return None };
        number.try_into().ok()
    }

    pub fn list(&self, id: Id) -> Option<&[Id]> {
        let Value::List(items) = &self.values[id] else { return None };
        Some(items)
    }

    pub fn global(&self, id: Id) -> Option<(&'a str, &'a str)> {
        let Value::Global(module, name) = self.values[id] else { return None };
        self.name(module).zip(self.name(name))
    }
}

fn call(callee: Id, arguments: Id) -> Value<'static> {
    Value::Call(Box::new(Call { callee, arguments, state: None, items: Vec::new() }))
}

fn signed(bytes: &[u8]) -> Value<'static> {
    if bytes.len() > size_of::<i64>() {
        return Value::Other("a number");
    }
    let sign = -i64::from(bytes.last().is_some_and(|&high| high >= 0x80));
    Value::Int(bytes.iter().rfold(sign, |high, &byte| high << 8 | i64::from(byte)))
}
