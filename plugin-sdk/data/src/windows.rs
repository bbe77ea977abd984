//! One long token stream, cut into samples for next-token prediction.

use std::marker::PhantomData;

use trainer_sdk::config::Table;
use trainer_sdk::host::attributes::{self, FieldAttributes};
use trainer_sdk::prelude::*;

use crate::labels::numbered;
use crate::npy::Encoding;
use crate::shelf::{Place, Shelf};

const LONGEST_CONTEXT: usize = 1 << 24;

/// The default of `part`, which is an `Option` because a rescan refuses the key.
pub const WHOLE: [f64; 2] = [0.0, 1.0];

/// How the stream is cut, as a config says.
pub struct Cut {
    pub context: Option<usize>,
    pub stride: Option<u64>,
    /// The fractions of the token stream at which the dataset starts and ends.
    pub part: Option<[f64; 2]>,
}

/// Where a token stream is stored.
#[derive(Serialize, Deserialize)]
pub struct Tokens {
    pub path: String,
    pub shelf: Shelf,
    pub place: Place,
    pub encoding: Encoding,
    pub count: u64,
    pub vocabulary: usize,
}

/// A format that holds tokens.
pub trait Corpus: 'static {
    type Config: Table;

    /// Finds the tokens, and may copy them into the index.
    fn index(
        config: Self::Config,
        role: &Role,
        writer: &mut index::Writer,
    ) -> Result<(Tokens, Cut)>;
}

/// The dataset of a [`Corpus`].
pub struct Windows<C>(Layout, PhantomData<C>);

#[derive(Serialize, Deserialize)]
struct Layout {
    tokens: Tokens,
    first: u64,
    context: usize,
    stride: u64,
    length: u64,
    /// Then every token is in one window, of which the last may be short, and there is no target.
    is_prediction: bool,
}

impl Layout {
    fn new(tokens: Tokens, Cut { context, stride, part }: Cut, role: &Role) -> Result<Self> {
        let of_training =
            || crate::labels::trained(role, "input")?.shape.first().copied().flatten();
        let Some(context) = context.or_else(of_training) else {
            bail!("missing field `context`: the number of tokens in a sample")
        };
        ensure!(
            (1..=LONGEST_CONTEXT).contains(&context),
            key = "context",
            "it must be 1 to {LONGEST_CONTEXT}"
        );
        if role.mode == Mode::Predict {
            ensure!(tokens.count > 0, "{} is empty", tokens.path);
            let (stride, length) = (context as u64, tokens.count.div_ceil(context as u64));
            return Ok(Self { tokens, first: 0, context, stride, length, is_prediction: true });
        }
        let (stride, [start, end]) = (stride.unwrap_or(context as u64), part.unwrap_or(WHOLE));
        ensure!(stride > 0, key = "stride", "it must be at least 1");
        ensure!(
            0.0 <= start && start < end && end <= 1.0,
            key = "part",
            "give two increasing fractions from 0 to 1"
        );
        let would_move = part.is_some() && index::Edition::Earlier.size() > 0;
        ensure!(!would_move, key = "part", "a rescan would move it, into another set's text");
        let [first, end] = [start, end].map(|share| (share * tokens.count as f64) as u64);
        let Some(slack) = (end - first).checked_sub(context as u64 + 1) else {
            bail!(
                "{} gives {} tokens, and one sample needs {}",
                tokens.path,
                end - first,
                context + 1
            )
        };
        Ok(Self {
            tokens,
            first,
            context,
            stride,
            length: slack / stride + 1,
            is_prediction: false,
        })
    }

    fn start(&self, index: u64) -> Result<u64> {
        ensure!(index < self.length, "there are only {} samples", self.length);
        Ok(self.first + index * self.stride)
    }
}

impl<C: Corpus> Dataset for Windows<C> {
    type Config = C::Config;

    fn build_index(config: C::Config, role: &Role) -> Result<()> {
        let mut writer = index::Writer::default();
        let (tokens, cut) = C::index(config, role, &mut writer)?;
        writer.finish_with(&Layout::new(tokens, cut, role)?)
    }

    fn open(_config: C::Config, _role: &Role) -> Result<Self> {
        Ok(Self(index::summary()?, PhantomData))
    }

    fn describe(&self) -> Result<Description> {
        let Layout { ref tokens, context, length, is_prediction, .. } = self.0;
        let field = |name| {
            Field::tensor(name, DType::Int64, &[context]).of_classes(numbered(tokens.vocabulary))
        };
        if is_prediction {
            // The padding is an id that any embedding has.
            let input = Field { shape: vec![None], padding: 0.0, ..field("input") };
            return Ok(Description { length, fields: vec![input] });
        }
        if self.0.stride < context as u64 {
            let overlap = context as u64 / self.0.stride;
            attributes::set_field("input", &FieldAttributes { overlap, ..Default::default() })?;
        }
        Ok(Description { length, fields: ["input", "target"].map(field).into() })
    }

    fn get(&self, index: u64) -> Result<Sample> {
        let Layout { tokens: Tokens { shelf, place, encoding, vocabulary, .. }, context, .. } =
            self.0;
        let (start, wanted) = (self.0.start(index)?, context + usize::from(!self.0.is_prediction));
        let count = (self.0.tokens.count - start).min(wanted as u64) as usize;
        let bytes = place.read(shelf, start * encoding.bytes as u64, count * encoding.bytes)?;
        let ids: Vec<_> = encoding.integers(&bytes).collect();
        if let Some(id) = ids.iter().find(|id| !(0..vocabulary as i64).contains(id)) {
            bail!("token {id} is outside a vocabulary of {vocabulary}");
        }
        if self.0.is_prediction {
            return Ok(Sample::default().with("input", Tensor::vector(ids)));
        }
        let [input, target] = [&ids[..context], &ids[1..]].map(|ids| Tensor::vector(ids.to_vec()));
        Ok(Sample::default().with("input", input).with("target", target))
    }

    fn name(&self, index: u64) -> Result<String> {
        Ok(format!("{}@{}", self.0.tokens.path, self.0.start(index)?))
    }
}
