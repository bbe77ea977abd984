//! GPT-2, with the names and layouts of transformers' `GPT2LMHeadModel`.

use serde_json::json;
use trainer_sdk::prelude::*;
use trainer_text::attention::{Sight, attend};
use trainer_text::{pretrained, tokens};

/// The standard deviation of the initial weights.
const DEVIATION: f32 = 0.02;

#[derive(Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(extend("examples" = [{ "layers": 2, "heads": 2, "width": 16 }]))]
struct Config {
    /// The number of transformer blocks.
    layers: usize,
    /// The attention heads in a block. They must divide `width`.
    heads: usize,
    /// The size of a token's embedding.
    width: usize,
    /// The most tokens in a sample: the rows of the position embedding. By default, the length of
    /// `input`.
    context: Option<usize>,
    /// The number of token ids: the rows of the token embedding. By default, as many as the data
    /// has.
    vocabulary: Option<usize>,
    /// The probability of dropout on the embeddings, and on what each block adds. Attention's
    /// weights have none.
    dropout: f32,
}

impl Default for Config {
    fn default() -> Self {
        Self { layers: 12, heads: 12, width: 768, context: None, vocabulary: None, dropout: 0.0 }
    }
}

struct Gpt {
    layers: usize,
    heads: usize,
    width: usize,
    context: usize,
    vocabulary: usize,
    dropout: f32,
}

impl Model for Gpt {
    type Config = Config;

    fn open(config: Config, data: &Description) -> Result<Self> {
        let Config { layers, heads, width, context, vocabulary, dropout } = config;
        let input = data.field("input")?;
        ensure!(layers > 0, key = "layers", "it must be at least 1");
        ensure!(
            width > 0 && width.is_multiple_of(heads),
            key = "heads",
            "a width of {width} is not divisible by {heads} heads"
        );
        ensure!((0.0..1.0).contains(&dropout), key = "dropout", "{dropout} is not in [0, 1)");
        let (&[length], Some(DType::Int64 | DType::Uint8)) = (&input.shape[..], input.dtype) else {
            bail!("`input` is not a row of token ids");
        };
        let tokens = data
            .fields
            .iter()
            .filter(|it| ["input", "target"].contains(&&*it.name))
            .map(|it| it.classes.len())
            .max();
        let is_known = vocabulary.is_some_and(|it| it > 0) || !input.classes.is_empty();
        ensure!(
            is_known,
            "missing field `vocabulary`: the data does not say which ids `input` may have"
        );
        let rows = |key: &str, given: Option<usize>, needed: Option<usize>| -> Result<usize> {
            let needed = needed.unwrap_or(0);
            let own = given.filter(|&it| it > 0).unwrap_or(needed);
            ensure!(own > 0, "missing field `{key}`: the data does not say it");
            ensure!(own >= needed, key = key, "the data needs {needed}");
            Ok(own)
        };
        let context = rows("context", context, tokens::longest(length))?;
        let vocabulary = rows("vocabulary", vocabulary, tokens)?;

        // Only GPT-2's own tokenizer is known to end a text with its last id.
        let end = (vocabulary == 50_257).then_some(50_256);
        pretrained::keep_config(&json!({
            "model_type": "gpt2",
            "architectures": ["GPT2LMHeadModel"],
            "n_layer": layers,
            "n_head": heads,
            "n_embd": width,
            "n_positions": context,
            "vocab_size": vocabulary,
            "embd_pdrop": dropout,
            "resid_pdrop": dropout,
            "attn_pdrop": 0.0,
            "bos_token_id": end,
            "eos_token_id": end,
        }))?;
        Ok(Self { layers, heads, width, context, vocabulary, dropout })
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let (ids, positions) = (tokens::ids(graph, "input")?, tokens::positions(graph)?);
        let length = ids.size(1)?;
        ensure!(length <= self.context, key = "context", "a sample has {length} tokens");
        let [embedding, places] =
            [("wte", self.vocabulary), ("wpe", self.context)].map(|(name, rows)| {
                graph.parameter(
                    &format!("transformer.{name}.weight"),
                    &[rows, self.width],
                    Init::Normal((0.0, DEVIATION)),
                )
            });
        let (embedding, sight) = (embedding?, Sight::within_documents(positions)?);
        let x = (embedding.take(0, ids)? + tokens::by_position(places?, length, positions))?;
        let mut x = nn::dropout(x, self.dropout)?;
        for layer in 0..self.layers {
            x = self.block(x, &format!("transformer.h.{layer}"), sight)?;
        }
        let scores = nn::layer_norm(x, "transformer.ln_f")?.linear(embedding, None)?;
        // Classes come second, as cross-entropy takes them.
        graph.output("output", scores.transpose(1, 2)?)
    }
}

impl Gpt {
    fn block<'g>(&self, x: Value<'g>, name: &str, sight: Sight<'g>) -> Result<Value<'g>> {
        let (shape, width) = (x.shape(), self.width);
        // GPT-2 scales the initial weights of residual projections down with depth.
        let onto = |x: Value<'g>, y, part: &str| {
            let deviation = DEVIATION / (2.0 * self.layers as f32).sqrt();
            x + nn::dropout(
                dense(y, &format!("{name}.{part}.c_proj"), width, deviation)?,
                self.dropout,
            )
        };

        let normal = nn::layer_norm(x, &format!("{name}.ln_1"))?;
        let all =
            dense(normal, &format!("{name}.attn.c_attn"), width.saturating_mul(3), DEVIATION)?;
        let all = all
            .reshape(&[shape[0], shape[1], 3, self.heads, width / self.heads])?
            .permute(&[2, 0, 3, 1, 4])?;
        let parts @ [queries, keys, values] = [all.at(0, 0)?, all.at(0, 1)?, all.at(0, 2)?];
        let attended = match sight {
            Sight::Causal => {
                queries.attention(keys, values, true)?.transpose(1, 2)?.reshape(&shape)?
            }
            _ => attend(parts, sight, 0.0)?,
        };
        let x = onto(x, attended, "attn")?;
        let normal = nn::layer_norm(x, &format!("{name}.ln_2"))?;
        onto(
            x,
            dense(normal, &format!("{name}.mlp.c_fc"), width.saturating_mul(4), DEVIATION)?
                .gelu(true)?,
            "mlp",
        )
    }
}

/// transformers' `Conv1D`: a linear layer whose weight is `[in, out]`.
fn dense<'g>(x: Value<'g>, name: &str, outputs: usize, deviation: f32) -> Result<Value<'g>> {
    let weight = x.graph().parameter(
        &format!("{name}.weight"),
        &[x.size(-1)?, outputs],
        Init::Normal((0.0, deviation)),
    )?;
    x.matmul(weight)?
        + x.graph().parameter(&format!("{name}.bias"), &[outputs], Init::Constant(0.0))
}

model!(Gpt);
