//! Tasks as messages and profiles name them: the operation, then its shapes in PyTorch's order.

use std::fmt::{self, Display, Formatter};

use crate::{Convolution, Heads, Kernel, Lines, Lookup, Matmul, Rows, Task, Windows};

impl Kernel {
    pub fn name(&self) -> String {
        let name = match self {
            Self::Unary(function) => return format!("{function:?}").to_lowercase(),
            Self::Binary(function) => return format!("{function:?}").to_lowercase(),
            Self::Compare(function) => return format!("{function:?}").to_lowercase(),
            Self::Reduce(fold, _) => return format!("{fold:?}").to_lowercase(),
            Self::Pool(function, _) => return format!("{function:?}_pool2d").to_lowercase(),
            Self::Copy(_) => "copy",
            Self::Place(_) => "pad",
            Self::Concat { .. } => "concat",
            Self::Select => "where",
            Self::Cast => "cast",
            Self::ReluGradient => "relu backward",
            Self::Gelu { .. } => "gelu",
            Self::GeluGradient { .. } => "gelu backward",
            Self::Random { .. } => "random",
            Self::Argmax(_) => "argmax",
            Self::Softmax { log: false, .. } => "softmax",
            Self::Softmax { log: true, .. } => "log_softmax",
            Self::LayerNorm(_) => "layer_norm",
            Self::LayerNormGradient(_) => "layer_norm input gradient",
            Self::LayerNormWeightGradient(_) => "layer_norm weight gradient",
            Self::Gather(_) => "gather",
            Self::ScatterAdd(_) => "scatter_add",
            Self::Matmul(_) => "matmul",
            Self::Attention(_) => "attention",
            Self::AttentionGradient(_) => "attention backward",
            Self::Conv(_) => "conv2d",
            Self::ConvInputGradient(_) => "conv2d input gradient",
            Self::ConvWeightGradient(_) => "conv2d weight gradient",
            Self::MaxPoolGradient(_) => "max_pool2d backward",
            Self::AveragePoolGradient(_) => "average_pool2d backward",
        };
        name.into()
    }
}

impl Display for Task {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        use Kernel::*;
        let one = match self {
            Self::Single(one) => one,
            Self::Chain(chain) => {
                let names = chain.links.iter().map(|link| link.instruction.kernel.name());
                return write!(f, "{} of [{}]", Vec::from_iter(names).join(", "), chain.count);
            }
        };
        let shapes: &dyn Display = match &one.kernel {
            Reduce(_, lines) | Argmax(lines) | Softmax { lines, .. } => lines,
            LayerNorm(rows) | LayerNormGradient(rows) | LayerNormWeightGradient(rows) => rows,
            Gather(Lookup { lines, .. }) | ScatterAdd(Lookup { lines, .. }) => lines,
            Matmul(product) => product,
            Attention(heads) | AttentionGradient(heads) => heads,
            Conv(conv) | ConvInputGradient(conv) | ConvWeightGradient(conv) => conv,
            Pool(_, windows) | MaxPoolGradient(windows) | AveragePoolGradient(windows) => windows,
            _ => &format!("[{}]", one.output.count),
        };
        write!(f, "{} of {shapes}", one.kernel.name())
    }
}

impl Display for Lines {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{:?} along dimension 1", [self.outer, self.length, self.inner])
    }
}

impl Display for Rows {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", [self.count, self.width])
    }
}

impl Display for Matmul {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { batch, rows, depth, columns, transposed } = *self;
        let [left, right] = transposed.map(|it| if it { " (transposed)" } else { "" });
        write!(f, "{:?}{left} by {:?}{right}", [batch, rows, depth], [batch, depth, columns])
    }
}

impl Display for Heads {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let [queries, keys] = [self.queries, self.keys].map(|rows| [self.count, rows, self.width]);
        write!(f, "queries {queries:?}, keys {keys:?}{}", if self.causal { ", causal" } else { "" })
    }
}

impl Display for Windows {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { batch, channels, image: [height, width], size, stride, padding, .. } = *self;
        let input = [batch, channels, height, width];
        write!(f, "{input:?}, kernel {size:?}, stride {stride:?}, padding {padding:?}")
    }
}

impl Display for Convolution {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {} filters", self.windows, self.filters)?;
        if self.dilation != [1, 1] {
            write!(f, ", dilation {:?}", self.dilation)?;
        }
        if self.groups > 1 {
            write!(f, ", {} groups", self.groups)?;
        }
        Ok(())
    }
}
