//! The fields of tokenized text, and whether a model can take them.

use trainer_sdk::prelude::*;

/// Models round their vocabulary up, but by less than this.
const SPARE_IDS: usize = 1024;

/// Takes a tokenizer that has over 1,024 ids fewer than the model, and so seems to be another's.
#[derive(Clone, Copy, Default, Serialize, Deserialize, JsonSchema)]
pub struct AnyTokenizer(bool);

/// Refuses an `input` that is not the ids of a model with these many, and these many positions.
pub fn check_input(
    data: &Description,
    [ids, positions]: [usize; 2],
    AnyTokenizer(any): AnyTokenizer,
) -> Result<()> {
    let input = data.field("input")?;
    let (&[length], Some(DType::Int64 | DType::Uint8)) = (&input.shape[..], input.dtype) else {
        bail!("`input` is not a row of token ids; give the dataset `text` and a `tokenizer`");
    };
    let own = input.classes.len();
    let has_names = input.classes.iter().zip(0u64..).any(|(name, id)| name.parse() != Ok(id));
    let misfit = format!(
        "the tokenizer has {own} ids, and the model's vocabulary {ids}; use the model's own"
    );
    ensure!(own <= ids, "{misfit}");
    ensure!(any || !has_names || ids - own <= SPARE_IDS, "{misfit}, or set any_tokenizer = true");
    check_length(length, positions)
}

/// The most tokens in `input`, if that is known. `length` is its own, if that is fixed.
pub fn longest(length: Option<usize>) -> Option<usize> {
    length.or(host::attributes::of_field("input").padded_lengths.last().copied())
}

fn check_length(length: Option<usize>, positions: usize) -> Result<()> {
    let longest = longest(length).unwrap_or(0);
    ensure!(
        longest <= positions,
        "a sample may have {longest} tokens, and the model has {positions} positions; lower the dataset's `max_length` or `context`"
    );
    Ok(())
}

/// Int64 `[batch, tokens]`. Padding is seen by no real token, so any id will do for it.
pub fn ids<'g>(graph: &'g Graph, field: &str) -> Result<Value<'g>> {
    graph.input(field)?.cast(DType::Int64)?.maximum(0)
}

/// Each token's place in its own document, if several are packed into a sample.
pub fn positions(graph: &Graph) -> Result<Option<Value<'_>>> {
    graph.has_input("positions").then(|| graph.input("positions")).transpose()
}

/// The row of `table` for each position of a micro-batch with `length` tokens a sample.
pub fn by_position<'g>(
    table: Value<'g>,
    length: usize,
    positions: Option<Value<'g>>,
) -> Result<Value<'g>> {
    let rows = table.size(0)?;
    ensure!(length <= rows, "a sample has {length} tokens, and the model has {rows} positions");
    positions.map_or_else(|| table.slice(0, 0..length), |positions| table.take(0, positions))
}
