//! BERT and DistilBERT, with the names of transformers' `…ForSequenceClassification`. Without a
//! head, a text's embedding is the mean over its tokens.

use trainer_sdk::host::attributes::VariableAttributes;
use trainer_sdk::prelude::*;
use trainer_text::attention::{Sight, attend, split_heads};
use trainer_text::pretrained::{Activation, ConfigPath, Layers, ModelConfig};
use trainer_text::tokens::{self, AnyTokenizer};

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    config: Option<ConfigPath>,
    /// Gives embeddings, and has no head. By default it does so if the data has no `target`.
    embed: Option<bool>,
    /// The probability of every dropout. By default, each is as in config.json.
    dropout: Option<f32>,
    any_tokenizer: AnyTokenizer,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Family {
    Bert,
    Distilbert,
}

/// What a family calls the parts of a block.
struct Names {
    blocks: &'static str,
    projections: [&'static str; 3],
    attention: [&'static str; 2],
    widening: &'static str,
    output: [&'static str; 2],
}

const BERT: Names = Names {
    blocks: "encoder.layer",
    projections: ["attention.self.query", "attention.self.key", "attention.self.value"],
    attention: ["attention.output.dense", "attention.output.LayerNorm"],
    widening: "intermediate.dense",
    output: ["output.dense", "output.LayerNorm"],
};

const DISTILBERT: Names = Names {
    blocks: "transformer.layer",
    projections: ["attention.q_lin", "attention.k_lin", "attention.v_lin"],
    attention: ["attention.out_lin", "sa_layer_norm"],
    widening: "ffn.lin1",
    output: ["ffn.lin2", "output_layer_norm"],
};

const HEADS: [&str; 3] = ["classifier.", "pre_classifier.", "bert.pooler."];
/// What pretrained files hold beside the encoder.
const UNUSED: [&str; 7] = [
    "cls.*",
    "vocab_*",
    "qa_outputs.*",
    "*classifier.*",
    "*pooler.*",
    "*.position_ids",
    "*.token_type_ids",
];

struct Bert {
    family: Family,
    layers: usize,
    heads: usize,
    width: usize,
    hidden: usize,
    vocabulary: usize,
    positions: usize,
    token_types: usize,
    activation: Activation,
    epsilon: f32,
    deviation: f32,
    dropout: f32,
    attention_dropout: f32,
    head_dropout: f32,
    /// The shape of the head's output, unless it has none.
    outputs: Option<Vec<usize>>,
}

impl Model for Bert {
    type Config = Config;

    fn open(config: Config, data: &Description) -> Result<Self> {
        ensure!(
            config.dropout.is_none_or(|it| (0.0..1.0).contains(&it)),
            key = "dropout",
            "it is not in [0, 1)"
        );
        let file = ModelConfig::read(config.config)?;
        let family = file.get(&["model_type"], None)?;
        let dropout =
            |names: &[&str], usual| config.dropout.map_or_else(|| file.get(names, Some(usual)), Ok);
        let usual_dropout = dropout(&["hidden_dropout_prob", "dropout"], 0.1)?;
        let target = data.field("target").ok();
        let is_next_token = target.is_some_and(|it| it.shape.contains(&None));
        ensure!(
            !is_next_token,
            "it cannot predict the next token; give the dataset a `label`, or a `positive`"
        );
        let has_head = !config.embed.unwrap_or(target.is_none());
        let this = Self {
            family,
            layers: file.size(&["num_hidden_layers", "n_layers"], None)?,
            heads: file.size(&["num_attention_heads", "n_heads"], None)?,
            width: file.size(&["hidden_size", "dim"], None)?,
            hidden: file.size(&["intermediate_size", "hidden_dim"], None)?,
            vocabulary: file.size(&["vocab_size"], None)?,
            positions: file.size(&["max_position_embeddings"], Some(512))?,
            token_types: file.size(&["type_vocab_size"], Some(2))?,
            activation: file.get(&["hidden_act", "activation"], Some(Activation::Gelu))?,
            epsilon: file.get(&["layer_norm_eps"], Some(1e-12))?,
            deviation: file.get(&["initializer_range"], Some(0.02))?,
            dropout: usual_dropout,
            attention_dropout: dropout(
                &["attention_probs_dropout_prob", "attention_dropout"],
                0.1,
            )?,
            head_dropout: match family {
                Family::Bert => dropout(&["classifier_dropout"], usual_dropout)?,
                Family::Distilbert => dropout(&["seq_classif_dropout"], 0.2)?,
            },
            outputs: has_head.then(|| nn::output_shape(None, data)).transpose()?,
        };
        let is_absolute =
            file.get(&["position_embedding_type"], Some("absolute".to_owned()))? == "absolute";
        if !is_absolute
            || file.get(&["sinusoidal_pos_embds"], Some(false))?
            || file.get(&["is_decoder"], Some(false))?
        {
            return Err(
                file.refuse("only an encoder with learned, absolute positions is supported")
            );
        } else if !this.width.is_multiple_of(this.heads) {
            return Err(file.refuse(format!(
                "a width of {} is not divisible by {} heads",
                this.width, this.heads
            )));
        }
        tokens::check_input(data, [this.vocabulary, this.positions], config.any_tokenizer)?;
        let class = if family == Family::Bert { "Bert" } else { "DistilBert" };
        file.keep(&format!(
            "{class}{}",
            if has_head { "ForSequenceClassification" } else { "Model" }
        ))?;
        Ok(this)
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let layers =
            Layers { graph, deviation: self.deviation, describe: &|name| self.describe(name) };
        let Some(shape) = &self.outputs else {
            if graph.has_input("positive") {
                graph.output("output.positive", self.embed(layers, "positive")?)?;
            }
            return graph.output("output", self.embed(layers, "input")?);
        };
        let first = self.encode(layers, "input")?.at(1, 0)?;
        let pooled = match self.family {
            Family::Bert => layers.linear(first, "bert.pooler.dense", self.width, true)?.tanh()?,
            Family::Distilbert => {
                layers.linear(first, "pre_classifier", self.width, true)?.relu()?
            }
        };
        let scores = layers.linear(
            nn::dropout(pooled, self.head_dropout)?,
            "classifier",
            shape.iter().product(),
            true,
        )?;
        graph.output("output", scores.reshape(&[&[first.size(0)?], &shape[..]].concat())?)
    }
}

impl Bert {
    /// That of the encoder's names, in a model with a head.
    fn prefix(&self) -> &'static str {
        if self.family == Family::Bert { "bert." } else { "distilbert." }
    }

    /// Files have the names with or without the prefix, and the oldest have TensorFlow's for a
    /// norm.
    fn describe(&self, name: &str) -> VariableAttributes {
        let bare = name.strip_prefix(self.prefix()).unwrap_or(name);
        let old = bare
            .replace("LayerNorm.weight", "LayerNorm.gamma")
            .replace("LayerNorm.bias", "LayerNorm.beta");
        let names = [bare, &old]
            .into_iter()
            .flat_map(|it| [it.to_owned(), format!("{}{it}", self.prefix())]);
        let unused = UNUSED.iter().filter(|_| bare == "embeddings.word_embeddings.weight");
        VariableAttributes {
            also_named: names.collect(),
            is_new: HEADS.iter().any(|head| name.starts_with(head)),
            replaces: unused.map(|&it| it.into()).collect(),
            ..Default::default()
        }
    }

    fn embed<'g>(&self, layers: Layers<'g, '_>, field: &str) -> Result<Value<'g>> {
        let x = self.encode(layers, field)?;
        let Sight::Masked(seen) = Sight::unpadded(layers.graph, field)? else {
            return x.mean(&[1]);
        };
        let weights = seen.float()?.reshape(&[x.size(0)?, x.size(1)?, 1])?;
        (x * weights)?.sum(&[1])? / weights.sum(&[1])
    }

    fn encode<'g>(&self, layers: Layers<'g, '_>, field: &str) -> Result<Value<'g>> {
        let (graph, prefix) =
            (layers.graph, if self.outputs.is_some() { self.prefix() } else { "" });
        let table = |name, rows| {
            layers.matrix(&format!("{prefix}embeddings.{name}_embeddings"), [rows, self.width])
        };
        let ids = tokens::ids(graph, field)?;
        let mut x = table("word", self.vocabulary)?.take(0, ids)?;
        if self.family == Family::Bert {
            let types = table("token_type", self.token_types)?;
            let is_pair = field == "input" && graph.has_input("token_type_ids");
            x = (x + if is_pair {
                types.take(0, graph.input("token_type_ids")?)
            } else {
                types.at(0, 0)
            })?;
        }
        x = (x + tokens::by_position(table("position", self.positions)?, ids.size(1)?, None))?;
        x = nn::dropout(
            self.norm(layers, x, &format!("{prefix}embeddings.LayerNorm"))?,
            self.dropout,
        )?;
        let (names, sight) = (
            if self.family == Family::Bert { &BERT } else { &DISTILBERT },
            Sight::unpadded(graph, field)?,
        );
        for layer in 0..self.layers {
            let name = |part: &str| format!("{prefix}{}.{layer}.{part}", names.blocks);
            let onto = |x: Value<'g>, y, [dense, norm]: [&str; 2], dropout| {
                let y = nn::dropout(layers.linear(y, &name(dense), self.width, true)?, dropout)?;
                self.norm(layers, (y + x)?, &name(norm))
            };
            let [queries, keys, values] = names.projections.map(|part| {
                split_heads(layers.linear(x, &name(part), self.width, true)?, self.heads)
            });
            let attended = attend([queries?, keys?, values?], sight, self.attention_dropout)?;
            x = onto(
                x,
                attended,
                names.attention,
                if self.family == Family::Bert { self.dropout } else { 0.0 },
            )?;
            let wide = self.activation.apply(layers.linear(
                x,
                &name(names.widening),
                self.hidden,
                true,
            )?)?;
            x = onto(x, wide, names.output, self.dropout)?;
        }
        Ok(x)
    }

    fn norm<'g>(&self, layers: Layers<'g, '_>, x: Value<'g>, name: &str) -> Result<Value<'g>> {
        let [weight, bias] = [("weight", 1.0), ("bias", 0.0)].map(|(part, start)| {
            layers.parameter(&format!("{name}.{part}"), &[self.width], Init::Constant(start))
        });
        x.layer_norm(weight?, bias?, self.epsilon)
    }
}

model!(Bert);
