//! Elementwise work and reductions, as one pass over memory.

use trainer_core::op::{Binary, Compare, Distribution, Unary};
use trainer_core::{DType, Key};

use super::Lines;
use crate::View;

/// `count` times over, it loads an element of each input, runs its links, and stores or folds some
/// of their results. A bfloat16 is widened as it is loaded, and rounded as it is stored.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Chain {
    pub count: usize,
    /// For each input.
    pub loads: Vec<View>,
    pub links: Vec<Link>,
    /// The first outputs.
    pub stores: Vec<Operand>,
    /// The other outputs: a float32 for each of the `lines`.
    pub folds: Vec<(Fold, Operand)>,
    pub lines: Option<Lines>,
}

impl Chain {
    /// No chain has more loads and links than this, together.
    pub const MOST_OPERANDS: usize = 128;

    /// Copies a view of its one input, and may change the width of floats.
    pub fn copy(view: View) -> Self {
        let stores = vec![Operand::Load(0)];
        Self { count: view.count(), loads: vec![view], stores, ..Self::default() }
    }

    /// Folds the lines of its one input.
    pub fn fold(fold: Fold, lines: Lines) -> Self {
        let (count, folds) = (lines.count() * lines.length, vec![(fold, Operand::Load(0))]);
        Self {
            count,
            loads: vec![View::whole(count)],
            folds,
            lines: Some(lines),
            ..Self::default()
        }
    }

    /// What is stored, and then what is folded.
    pub fn results(&self) -> impl Iterator<Item = Operand> {
        self.stores.iter().copied().chain(self.folds.iter().map(|&(_, operand)| operand))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Link {
    pub function: Function,
    pub operands: Vec<Operand>,
    /// Of its result.
    pub dtype: DType,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Operand {
    Load(usize),
    /// An earlier one.
    Link(usize),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Function {
    Unary(Unary),
    Binary(Binary),
    Compare(Compare),
    /// Of a condition, the value where it holds, and the value where it does not.
    Select,
    Cast,
    /// To the nearest bfloat16.
    Round,
    /// Of the output's gradient and the output.
    ReluGradient,
    Gelu {
        approximate: bool,
    },
    /// Of the output's gradient and the input.
    GeluGradient {
        approximate: bool,
    },
    /// Element `i` is number `i` of `key.at(stream)`: its [`uniform`], or its [`Key::normal`].
    Random {
        distribution: Distribution,
        stream: u64,
    },
}

/// A number in [0, 1). [`Key::uniform`] multiplies in 64 bits, which neither AVX2 nor a GPU can.
#[inline(always)]
pub fn uniform(key: Key, counter: u32) -> f32 {
    // The finaliser of MurmurHash3.
    #[inline(always)]
    fn mix(x: u32) -> u32 {
        let x = (x ^ (x >> 16)).wrapping_mul(0x85eb_ca6b);
        let x = (x ^ (x >> 13)).wrapping_mul(0xc2b2_ae35);
        x ^ (x >> 16)
    }
    let bits = mix(mix(counter ^ key.0 as u32) ^ (key.0 >> 32) as u32);
    (bits >> 8) as i32 as f32 / (1 << 24) as f32
}

/// How a reduction joins two numbers. NaN wins a maximum and a minimum.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Fold {
    Sum,
    Max,
    Min,
}
