//! Attention with masks and dropout, spelt so that the host fuses it.

use trainer_sdk::prelude::*;

/// Which keys a query sees.
#[derive(Clone, Copy)]
pub enum Sight<'g> {
    All,
    /// Its own, and those before it.
    Causal,
    /// Uint8, which broadcasts to `[batch, heads, queries, keys]`. Each query must see some key.
    Masked(Value<'g>),
}

impl<'g> Sight<'g> {
    /// The tokens of `field` that are not padding.
    pub fn unpadded(graph: &'g Graph, field: &str) -> Result<Self> {
        let (ids, name) = (graph.input(field)?, format!("{field}.lengths"));
        if !graph.has_input(&name) {
            return Ok(Self::All);
        }
        let lengths = graph.input(&name)?.maximum(1)?.reshape(&[ids.size(0)?, 1, 1, 1])?;
        places(graph, ids.size(1)?)?.lt(lengths).map(Self::Masked)
    }

    /// Causal. With the `positions` of packed documents, no query sees another document.
    pub fn within_documents(positions: Option<Value<'g>>) -> Result<Self> {
        let Some(positions) = positions else { return Ok(Self::Causal) };
        let keys = places(positions.graph(), positions.size(1)?)?;
        let starts = (keys - positions)?.unsqueeze(1)?.unsqueeze(3)?;
        keys.ge(starts)?.select(keys.le(keys.unsqueeze(1))?, 0).map(Self::Masked)
    }
}

fn places(graph: &Graph, count: usize) -> Result<Value<'_>> {
    graph.constant(Tensor::vector((0..count as i64).collect()))
}

/// From `[batch, tokens, heads * size]` to `[batch, heads, tokens, size]`.
pub fn split_heads(x: Value<'_>, heads: usize) -> Result<Value<'_>> {
    x.reshape(&[x.size(0)?, x.size(1)?, heads, x.size(2)? / heads])?.transpose(1, 2)
}

/// Takes what [`split_heads`] gives, and joins the heads again. Several heads may share keys and
/// values.
pub fn attend<'g>(
    [queries, keys, values]: [Value<'g>; 3],
    sight: Sight<'g>,
    dropout: f32,
) -> Result<Value<'g>> {
    let (graph, shape) = (queries.graph(), queries.shape());
    let &[batch, heads, tokens, size] = &shape[..] else { bail!("the queries are {shape:?}") };
    let repeated = |x: Value<'g>| match x.size(1)? {
        own if own == heads => Ok(x),
        own => x.unsqueeze(2)?.broadcast(&[batch, own, heads / own, tokens, size])?.reshape(&shape),
    };
    let (keys, values) = (repeated(keys)?, repeated(values)?);
    let mut scores = (queries.matmul(keys.transpose(2, 3)?)? * (size as f64).powf(-0.5))?;
    let seen = match sight {
        Sight::All => None,
        Sight::Causal => Some(places(graph, tokens)?.le(places(graph, tokens)?.unsqueeze(1))?),
        Sight::Masked(seen) => Some(seen),
    };
    if let Some(seen) = seen {
        scores = seen.select(scores, f32::NEG_INFINITY)?;
    }
    let attended = nn::dropout(scores.softmax(-1)?, dropout)?.matmul(values)?;
    attended.transpose(1, 2)?.reshape(&[batch, tokens, heads * size])
}
