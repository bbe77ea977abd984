//! Llama, and others of its `model_type` such as SmolLM2, with the names of transformers'
//! `LlamaForCausalLM`.

mod rotary;

use trainer_sdk::graph::op::Reduce;
use trainer_sdk::host::attributes::VariableAttributes;
use trainer_sdk::prelude::*;
use trainer_text::attention::{Sight, attend, split_heads};
use trainer_text::pretrained::{Activation, ConfigPath, Layers, ModelConfig};
use trainer_text::tokens::{self, AnyTokenizer};

use crate::rotary::{Rotary, Rotation};

const EMBEDDING: &str = "model.embed_tokens";

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
struct Config {
    config: Option<ConfigPath>,
    any_tokenizer: AnyTokenizer,
}

struct Llama {
    layers: usize,
    heads: usize,
    key_heads: usize,
    head_size: usize,
    width: usize,
    hidden: usize,
    vocabulary: usize,
    activation: Activation,
    epsilon: f32,
    deviation: f32,
    attention_dropout: f32,
    has_attention_bias: bool,
    has_mlp_bias: bool,
    is_tied: bool,
    rotary: Rotary,
}

impl Model for Llama {
    type Config = Config;

    fn open(config: Config, data: &Description) -> Result<Self> {
        let file = ModelConfig::read(config.config)?;
        let family: String = file.get(&["model_type"], None)?;
        if family != "llama" {
            return Err(file.refuse(format!(
                "its `model_type` is `{family}`, not `llama`; `trainer.fit` takes any model"
            )));
        }
        let has_label =
            data.field("target").is_ok_and(|it| it.shape.is_empty() || it.classes.is_empty());
        ensure!(
            !has_label,
            "it predicts the next token; leave `label` out, or classify with `bert`"
        );
        let (width, heads) =
            (file.size(&["hidden_size"], None)?, file.size(&["num_attention_heads"], None)?);
        let head_size = file.size(&["head_dim"], Some(width / heads))?;
        let this = Self {
            layers: file.size(&["num_hidden_layers"], None)?,
            heads,
            key_heads: file.size(&["num_key_value_heads"], Some(heads))?,
            head_size,
            width,
            hidden: file.size(&["intermediate_size"], None)?,
            vocabulary: file.size(&["vocab_size"], None)?,
            activation: file.get(&["hidden_act"], Some(Activation::Silu))?,
            epsilon: file.get(&["rms_norm_eps"], Some(1e-6))?,
            deviation: file.get(&["initializer_range"], Some(0.02))?,
            attention_dropout: file.get(&["attention_dropout"], Some(0.0))?,
            has_attention_bias: file.get(&["attention_bias"], Some(false))?,
            has_mlp_bias: file.get(&["mlp_bias"], Some(false))?,
            is_tied: file.get(&["tie_word_embeddings"], Some(false))?,
            rotary: Rotary::new(&file, head_size)?,
        };
        if !heads.is_multiple_of(this.key_heads) || !head_size.is_multiple_of(2) {
            return Err(
                file.refuse("the key heads must divide the heads, and a head's size be even")
            );
        }
        let positions = file.size(&["max_position_embeddings"], Some(2048))?;
        tokens::check_input(data, [this.vocabulary, positions], config.any_tokenizer)?;
        file.keep("LlamaForCausalLM").map(|()| this)
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        let layers =
            Layers { graph, deviation: self.deviation, describe: &|name| self.describe(name) };
        let (ids, positions) = (tokens::ids(graph, "input")?, tokens::positions(graph)?);
        let (rotation, sight) =
            (self.rotary.at(graph, ids.size(1)?, positions)?, Sight::within_documents(positions)?);
        let embedding = layers.matrix(EMBEDDING, [self.vocabulary, self.width])?;
        let mut x = embedding.take(0, ids)?;
        for layer in 0..self.layers {
            x = self.block(layers, x, &format!("model.layers.{layer}"), (rotation, sight))?;
        }
        let x = self.norm(layers, x, "model.norm")?;
        let head = if self.is_tied {
            embedding
        } else {
            layers.matrix("lm_head", [self.vocabulary, self.width])?
        };
        // Classes come second, as cross-entropy takes them.
        graph.output("output", x.linear(head, None)?.transpose(1, 2)?)
    }
}

impl Llama {
    fn describe(&self, name: &str) -> VariableAttributes {
        let mut attributes = VariableAttributes::default();
        if name.starts_with(EMBEDDING) {
            attributes.replaces = vec!["*.rotary_emb.inv_freq".into(), "lm_head.weight".into()];
            attributes.also_named.extend(self.is_tied.then(|| "lm_head.weight".into()));
        }
        attributes
    }

    fn block<'g>(
        &self,
        layers: Layers<'g, '_>,
        x: Value<'g>,
        name: &str,
        (rotation, sight): (Rotation<'g>, Sight<'g>),
    ) -> Result<Value<'g>> {
        let project = |x, part: &str, outputs| {
            layers.linear(
                x,
                &format!("{name}.self_attn.{part}_proj"),
                outputs,
                self.has_attention_bias,
            )
        };
        let normal = self.norm(layers, x, &format!("{name}.input_layernorm"))?;
        let [queries, keys, values] =
            [("q", self.heads), ("k", self.key_heads), ("v", self.key_heads)].map(
                |(part, heads)| {
                    split_heads(project(normal, part, heads.saturating_mul(self.head_size))?, heads)
                },
            );
        let turned = [rotation.apply(queries?)?, rotation.apply(keys?)?, values?];
        let x = (x + project(attend(turned, sight, self.attention_dropout)?, "o", self.width))?;

        let project = |x, part: &str, outputs| {
            layers.linear(x, &format!("{name}.mlp.{part}_proj"), outputs, self.has_mlp_bias)
        };
        let normal = self.norm(layers, x, &format!("{name}.post_attention_layernorm"))?;
        let gate = self.activation.apply(project(normal, "gate", self.hidden)?)?;
        x + project((gate * project(normal, "up", self.hidden))?, "down", self.width)
    }

    fn norm<'g>(&self, layers: Layers<'g, '_>, x: Value<'g>, name: &str) -> Result<Value<'g>> {
        let weight =
            layers.parameter(&format!("{name}.weight"), &[self.width], Init::Constant(1.0))?;
        let root = ((x * x)?.reduce(Reduce::Mean, &[-1], true)? + self.epsilon)?.sqrt()?;
        (x / root)? * weight
    }
}

model!(Llama);
