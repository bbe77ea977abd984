//! Kernels as messages and profiles name them: the operation, then its shapes in PyTorch's order.

use std::fmt::{self, Display, Formatter};

use super::{
    Attention, Chain, Convolution, Function, Kernel, Lines, Logits, Lookup, Matmul, Ranking,
    Regions, Rows, Suppression, Windows,
};

impl Kernel {
    pub fn name(&self) -> String {
        let name = match self {
            Self::Chain(chain) => return chain.name(),
            Self::Pool(function, _) => return format!("{function:?}_pool2d").to_lowercase(),
            Self::Place(_) => "pad",
            Self::Concat { .. } => "concat",
            Self::Argmax(_) => "argmax",
            Self::TopK(_) => "topk",
            Self::Softmax { log: false, .. } => "softmax",
            Self::Softmax { log: true, .. } => "log_softmax",
            Self::LayerNorm(Rows { centred: true, .. }) => "layer_norm",
            Self::LayerNorm(_) => "rms_norm",
            Self::LayerNormGradient(Rows { centred: true, .. }) => "layer_norm backward",
            Self::LayerNormGradient(_) => "rms_norm backward",
            Self::Gather(_) => "gather",
            Self::ScatterAdd(_) => "scatter_add",
            Self::Matmul(_) => "matmul",
            Self::Attention(_) => "attention",
            Self::AttentionGradient(_) => "attention backward",
            Self::CrossEntropy(_) => "cross_entropy",
            Self::CrossEntropyGradient(_) => "cross_entropy backward",
            Self::Conv(_) => "conv2d",
            Self::ConvInputGradient(_) => "conv2d input gradient",
            Self::ConvWeightGradient(_) => "conv2d weight gradient",
            Self::MaxPoolGradient(_) => "max_pool2d backward",
            Self::AveragePoolGradient(_) => "average_pool2d backward",
            Self::RoiAlign(_) => "roi_align",
            Self::RoiAlignGradient(_) => "roi_align backward",
            Self::Nms(_) => "nms",
        };
        name.into()
    }

    pub(crate) fn shapes(&self) -> Option<&dyn Display> {
        use Kernel::*;
        Some(match self {
            Chain(chain) => chain.lines.as_ref()?,
            Place(_) | Concat { .. } => return None,
            Argmax(lines) | Softmax { lines, .. } => lines,
            LayerNorm(rows) | LayerNormGradient(rows) => rows,
            Gather(Lookup { lines, .. }) | ScatterAdd(Lookup { lines, .. }) => lines,
            Matmul(product) => product,
            Attention(attention) | AttentionGradient(attention) => attention,
            CrossEntropy(logits) | CrossEntropyGradient(logits) => logits,
            Conv(conv) | ConvInputGradient(conv) | ConvWeightGradient(conv) => conv,
            Pool(_, windows) | MaxPoolGradient(windows) | AveragePoolGradient(windows) => windows,
            TopK(ranking) => ranking,
            RoiAlign(regions) | RoiAlignGradient(regions) => regions,
            Nms(suppression) => suppression,
        })
    }
}

impl Chain {
    fn name(&self) -> String {
        let links = self.links.iter().map(|link| match link.function {
            Function::Unary(function) => format!("{function:?}"),
            Function::Binary(function) => format!("{function:?}"),
            Function::Compare(function) => format!("{function:?}"),
            Function::Select => "where".into(),
            Function::Cast | Function::Round => "cast".into(),
            Function::ReluGradient => "relu backward".into(),
            Function::Gelu { .. } => "gelu".into(),
            Function::GeluGradient { .. } => "gelu backward".into(),
            Function::Random { .. } => "random".into(),
        });
        let names = Vec::from_iter(links.chain(self.folds.iter().map(|it| format!("{:?}", it.0))));
        if names.is_empty() { "copy".into() } else { names.join(", ").to_lowercase() }
    }
}

impl Display for Logits {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", [self.rows, self.classes])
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

impl Display for Ranking {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}, k = {}", [self.rows, self.length], self.count)
    }
}

impl Display for Suppression {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}", [self.rows, self.boxes, 4])
    }
}

impl Display for Regions {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { batch, channels, image: [height, width], boxes, size, .. } = *self;
        write!(f, "{:?}, {boxes} boxes each, output {size:?}", [batch, channels, height, width])
    }
}

impl Display for Matmul {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let Self { batch, rows, depth, columns, transposed, .. } = *self;
        let [left, right] = transposed.map(|it| if it { " (transposed)" } else { "" });
        write!(f, "{:?}{left} by {:?}{right}", [batch, rows, depth], [batch, depth, columns])
    }
}

impl Display for Attention {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let [queries, keys, ..] = self.shapes();
        write!(f, "queries {queries:?}, keys {keys:?}")?;
        let notes = [
            (self.causal, "causal"),
            (self.mask.is_some(), "masked"),
            (self.dropout.is_some(), "with dropout"),
        ];
        notes.iter().filter(|(holds, _)| *holds).try_for_each(|(_, note)| write!(f, ", {note}"))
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
