//! Writing a program, in steps that are a little larger than instructions. Pure.
//!
//! A step may overwrite the registers 1 to 5. Register 0 is for arithmetic and a helper's result, and 6 to 9 keep their
//! values throughout. The encoding is that of RFC 9669, for machines that are little-endian.

use std::os::fd::{AsFd, AsRawFd, RawFd};

use super::Map;

const LOAD_WIDE: u8 = 0x18;
const LOAD: u8 = 0x61;
const STORE: u8 = 0x63;
const ARITHMETIC: u8 = 0x07;
const TO_BIG_ENDIAN: u8 = 0xdc;
const JUMP: u8 = 0x05;
const CALL: u8 = 0x85;
const EXIT: u8 = 0x95;
const MOVE: u8 = 0xb0;
const FROM_REGISTER: u8 = 0x08;
const IS_MAP: Register = Register(1);
const IS_MAP_VALUE: Register = Register(2);
/// Where operands are put that are not in a register yet.
const LEFT: Register = Register(4);
const RIGHT: Register = Register(5);

/// One of 0 to 9. A program starts with its packet in 1.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Register(pub u8);

/// Some bytes of the memory that a register points at.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    base: Register,
    /// How far from there they start.
    pub offset: usize,
    /// How many they are.
    pub size: usize,
}

impl Place {
    /// Those at an offset from `base`.
    pub const fn new(base: Register, offset: usize, size: usize) -> Self {
        Self { base, offset, size }
    }

    /// Those that follow these.
    pub const fn then(self, size: usize) -> Self {
        self.part(self.size, size)
    }

    /// Those at an offset from the start of these.
    pub const fn part(self, offset: usize, size: usize) -> Self {
        Self { base: self.base, offset: self.offset + offset, size }
    }

    /// All from the first of these to the last of those.
    pub const fn through(self, last: Self) -> Self {
        Self { size: last.offset + last.size - self.offset, ..self }
    }

    /// The same field of another copy of `whole`, which `base` points at.
    pub const fn moved(self, whole: Self, base: Register) -> Self {
        Self { base, offset: self.offset - whole.offset, size: self.size }
    }

    /// Where they are in a copy of `whole`.
    pub const fn within(self, whole: Self) -> std::ops::Range<usize> {
        self.offset - whole.offset..self.offset - whole.offset + self.size
    }

    /// In pieces that a register holds.
    fn words(self) -> impl Iterator<Item = Self> {
        let mut done = 0;
        std::iter::from_fn(move || {
            let size = [8, 4, 2, 1].into_iter().find(|size| done + size <= self.size)?;
            done += size;
            Some(self.part(done - size, size))
        })
    }

    fn width(self) -> u8 {
        match self.size {
            4 => 0x00,
            2 => 0x08,
            1 => 0x10,
            8 => 0x18,
            size => panic!("no register holds {size} bytes"),
        }
    }
}

/// A value that a step takes. A register, a number, a map and what is in a place turn into one.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "they need no introduction")]
pub enum Operand {
    Register(Register),
    Number(u64),
    Content(Place),
    Address(Place),
    Map(RawFd),
    OnlyValue(RawFd),
}

impl Operand {
    /// The address of the value of an array that has only one.
    pub fn only_value(map: &Map) -> Self {
        Self::OnlyValue(map.as_fd().as_raw_fd())
    }
}

impl From<Register> for Operand {
    fn from(register: Register) -> Self {
        Self::Register(register)
    }
}

impl From<usize> for Operand {
    fn from(number: usize) -> Self {
        Self::Number(number as u64)
    }
}

impl From<Place> for Operand {
    fn from(place: Place) -> Self {
        Self::Content(place)
    }
}

impl From<&Map> for Operand {
    fn from(map: &Map) -> Self {
        Self::Map(map.as_fd().as_raw_fd())
    }
}

/// Arithmetic on 64 bits.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "they need no introduction")]
pub enum Operation {
    Add = 0x00,
    Subtract = 0x10,
    Multiply = 0x20,
    Or = 0x40,
    And = 0x50,
    ShiftLeft = 0x60,
    ShiftRight = 0x70,
    Xor = 0xa0,
}

/// A comparison of numbers with no sign.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "they need no introduction")]
pub enum Condition {
    Is = 0x10,
    Exceeds = 0x20,
    HasAnyOf = 0x40,
    IsNot = 0x50,
    IsBelow = 0xa0,
}

/// A function of the kernel's, as `bpf-helpers(7)` names it. Linux 5.15 has them all, and gives them to any licence.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "the manual page describes them")]
pub enum Helper {
    MapLookupElem = 1,
    MapUpdateElem = 2,
    MapDeleteElem = 3,
    GetPrandomU32 = 7,
    SkbStoreBytes = 9,
    L4CsumReplace = 11,
    Redirect = 23,
    SkbLoadBytes = 26,
    SkbAdjustRoom = 50,
    RingbufOutput = 130,
    RedirectPeer = 155,
    KtimeGetCoarseNs = 160,
}

/// A point in a program that can be jumped to.
#[derive(Clone, Copy, Debug)]
pub struct Label(usize);

/// A program that is being written.
#[derive(Debug, Default)]
pub struct Assembler {
    code: Vec<[u8; 8]>,
    /// Where each label is, once it has been placed.
    labels: Vec<Option<usize>>,
    jumps: Vec<(usize, Label)>,
}

impl Assembler {
    /// A label that is yet to be placed.
    pub fn label(&mut self) -> Label {
        self.labels.push(None);
        Label(self.labels.len() - 1)
    }

    /// Puts a label before the next step.
    pub fn place(&mut self, label: Label) {
        self.labels[label.0] = Some(self.code.len());
    }

    /// Gives a register a value.
    pub fn set(&mut self, register: Register, value: impl Into<Operand>) -> &mut Self {
        match value.into() {
            Operand::Content(place) => self.emit(LOAD | place.width(), register, place.base, place.offset, 0),
            Operand::Address(place) => _ = self.set(register, place.base).apply(register, Operation::Add, place.offset),
            Operand::Map(fd) => self.emit_wide(register, IS_MAP, fd as u64),
            Operand::OnlyValue(fd) => self.emit_wide(register, IS_MAP_VALUE, fd as u64),
            Operand::Number(number) if number > i32::MAX as u64 => self.emit_wide(register, Register(0), number),
            value => self.emit_with(ARITHMETIC | MOVE, register, value),
        }
        self
    }

    /// Changes a register.
    pub fn apply(&mut self, register: Register, operation: Operation, value: impl Into<Operand>) -> &mut Self {
        self.emit_with(ARITHMETIC | operation as u8, register, value.into());
        self
    }

    /// Leaves a register's lowest two bytes, in the network's order.
    pub fn to_network_order(&mut self, register: Register) -> &mut Self {
        self.emit(TO_BIG_ENDIAN, register, Register(0), 0, 16);
        self
    }

    /// Writes as much of a value as a place holds.
    pub fn store(&mut self, place: Place, value: impl Into<Operand>) -> &mut Self {
        let source = self.in_register(value.into(), RIGHT);
        self.emit(STORE | place.width(), place.base, source, place.offset, 0);
        self
    }

    /// Copies between places of one size, from the first byte on.
    pub fn copy(&mut self, to: Place, from: Place) {
        assert_eq!(to.size, from.size);
        for (to, from) in to.words().zip(from.words()) {
            self.store(to, from);
        }
    }

    /// Goes on at a label.
    pub fn jump(&mut self, to: Label) {
        self.emit(JUMP, Register(0), Register(0), 0, 0);
        self.jumps.push((self.code.len() - 1, to));
    }

    /// Does so if a condition holds.
    pub fn jump_if(&mut self, left: impl Into<Operand>, condition: Condition, right: impl Into<Operand>, to: Label) {
        let left = self.in_register(left.into(), LEFT);
        self.emit_with(JUMP | condition as u8, left, right.into());
        self.jumps.push((self.code.len() - 1, to));
    }

    /// Does so unless two places of one size hold the same.
    pub fn jump_unless_alike(&mut self, one: Place, other: Place, to: Label) {
        assert_eq!(one.size, other.size);
        for (one, other) in one.words().zip(other.words()) {
            self.jump_if(one, Condition::IsNot, other, to);
        }
    }

    /// Writes steps that are taken only if a condition holds.
    pub fn when(
        &mut self,
        left: impl Into<Operand>,
        condition: Condition,
        right: impl Into<Operand>,
        steps: impl FnOnce(&mut Self),
    ) {
        let (then, end) = (self.label(), self.label());
        match condition {
            Condition::Is => self.jump_if(left, Condition::IsNot, right, end),
            Condition::IsNot => self.jump_if(left, Condition::Is, right, end),
            _ => {
                self.jump_if(left, condition, right, then);
                self.jump(end);
            }
        }
        self.place(then);
        steps(self);
        self.place(end);
    }

    /// Calls a helper.
    pub fn call(&mut self, helper: Helper, arguments: &[Operand]) {
        for (register, argument) in (1..).zip(arguments) {
            self.set(Register(register), *argument);
        }
        self.emit(CALL, Register(0), Register(0), 0, helper as i32);
    }

    /// Ends the program, with what is in register 0.
    pub fn exit(&mut self) {
        self.emit(EXIT, Register(0), Register(0), 0, 0);
    }

    pub(super) fn finish(mut self) -> Vec<[u8; 8]> {
        for (position, label) in self.jumps {
            let distance = self.labels[label.0].expect("each label is placed") as isize - position as isize - 1;
            self.code[position][2..4].copy_from_slice(&i16::try_from(distance).expect("a near label").to_le_bytes());
        }
        self.code
    }

    fn in_register(&mut self, value: Operand, spare: Register) -> Register {
        if let Operand::Register(register) = value {
            return register;
        }
        self.set(spare, value);
        spare
    }

    fn emit_with(&mut self, opcode: u8, target: Register, value: Operand) {
        match value {
            Operand::Number(number) if number <= i32::MAX as u64 => {
                self.emit(opcode, target, Register(0), 0, number as i32)
            }
            value => {
                let source = self.in_register(value, RIGHT);
                self.emit(opcode | FROM_REGISTER, target, source, 0, 0);
            }
        }
    }

    fn emit_wide(&mut self, target: Register, kind: Register, value: u64) {
        self.emit(LOAD_WIDE, target, kind, 0, value as i32);
        self.emit(0, Register(0), Register(0), 0, (value >> 32) as i32);
    }

    fn emit(&mut self, opcode: u8, target: Register, source: Register, offset: usize, constant: i32) {
        let ([low, high], [a, b, c, d]) = ((offset as u16).to_le_bytes(), constant.to_le_bytes());
        self.code.push([opcode, source.0 << 4 | target.0, low, high, a, b, c, d]);
    }
}
