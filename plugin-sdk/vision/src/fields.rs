//! The keys and behaviour that transforms of one tensor have in common.

use std::borrow::Cow;
use std::marker::PhantomData;

use schemars::{Schema, SchemaGenerator};
use serde_json::{Map, Value as Json, json};
use trainer_sdk::config::{self, OneOrMany};
use trainer_sdk::prelude::*;

use crate::boxes::Move;
use crate::masks::{self, MASK};
use crate::warp::Warp;
use crate::{clips, geometry};

/// Changes one tensor. Export it as [`OnFields`].
pub trait FieldTransform: Sized + 'static {
    /// The plugin's table, without `field` and `probability`.
    type Config: config::Table;

    /// The default of `probability`, for a transform that may be left out of a sample.
    const PROBABILITY: Option<f32> = None;

    /// [`Stage::Either`] for one that draws nothing, and has
    /// [`apply_to_batch`](Self::apply_to_batch).
    const STAGE: Stage = Stage::Sample;

    /// Whether it has [`apply_in_graph`](Self::apply_in_graph).
    const HAS_GRAPH: bool = false;

    /// Whether it takes a clip, which it then gets a frame at a time, with the same draws for each.
    const BY_FRAME: bool = false;

    /// Change `field` to describe what goes out.
    fn open(config: Self::Config, field: &mut Field) -> Result<Self>;

    /// Gives what became of an image's coordinates, if they changed.
    fn apply(&self, _tensor: &mut Tensor, _random: &mut Random) -> Result<Option<Move>> {
        Ok(None)
    }

    /// In place of [`apply`](Self::apply), for one that may rotate or shear. Gives each map, in
    /// order.
    fn warp(&self, _tensor: &mut Tensor, _random: &mut Random) -> Result<Vec<Warp>> {
        Ok(Vec::new())
    }

    /// Does to each row of a micro-batch's tensor what `apply` does.
    fn apply_to_batch(&self, _tensor: &mut Tensor) -> Result<()> {
        bail!("it works on samples only")
    }

    /// As [`apply_to_batch`](Self::apply_to_batch), for the device to run.
    fn apply_in_graph<'g>(&self, _graph: &'g Graph, _batch: Value<'g>) -> Result<Value<'g>> {
        bail!("it has no graph")
    }
}

/// Applies a transform to each field under the key `field`, with draws of its own. Boxes and masks
/// move with `input`.
pub struct OnFields<T> {
    fields: Vec<(String, T)>,
    /// Those of the fields that it gets a frame at a time.
    clips: Vec<String>,
    probability: Option<f32>,
    has_mask: bool,
}

#[derive(Deserialize, JsonSchema)]
struct Shared {
    /// The field to change, or a list of fields, each of which gets its own draws.
    #[serde(default = "only_input")]
    field: OneOrMany<String>,
    /// The probability that a sample is changed.
    probability: Option<f32>,
}

fn only_input() -> OneOrMany<String> {
    OneOrMany(vec!["input".into()])
}

/// The table of an [`OnFields`]: the transform's own keys, `field`, and perhaps `probability`.
#[derive(Deserialize)]
#[serde(transparent, bound = "")]
pub struct FieldsTable<T> {
    keys: Map<String, Json>,
    #[serde(skip)]
    transform: PhantomData<T>,
}

impl<T: FieldTransform> JsonSchema for FieldsTable<T> {
    fn schema_name() -> Cow<'static, str> {
        T::Config::schema_name()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        let (mut own, mut shared) = (config::schema::<T::Config>(), config::schema::<Shared>());
        own["type"] = json!("object");
        own["properties"]["field"] = shared["properties"]["field"].take();
        if let Some(default) = T::PROBABILITY {
            own["properties"]["probability"] = shared["properties"]["probability"].take();
            own["properties"]["probability"]["default"] = json!(default);
        }
        own.try_into().unwrap_or_default()
    }
}

impl<T: FieldTransform> Transform for OnFields<T> {
    type Config = FieldsTable<T>;

    const STAGE: Stage = T::STAGE;
    const HAS_GRAPH: bool = T::HAS_GRAPH;

    fn open(table: Self::Config, data: &mut Description) -> Result<Self> {
        let is_shared =
            |key: &str| key == "field" || key == "probability" && T::PROBABILITY.is_some();
        let (shared, own): (Map<_, _>, Map<_, _>) =
            table.keys.into_iter().partition(|(key, _)| is_shared(key));
        let Shared { field, probability } = config::parse(&serde_json::to_string(&shared)?)?;
        let (probability, own) = (probability.or(T::PROBABILITY), serde_json::to_string(&own)?);
        ensure!(
            probability.is_none_or(|it| (0.0..=1.0).contains(&it)),
            key = "probability",
            "it is not in [0, 1]"
        );

        ensure!(!field.0.is_empty(), key = "field", "the list is empty");
        let is_listed = |name: &str| field.0.iter().any(|it| it == name);
        let has_mask = is_listed("input") && masks::is_described(data);
        ensure!(
            !has_mask || !is_listed(MASK),
            key = "field",
            "`{MASK}` is a mask, which moves with `input` by itself; leave it out"
        );

        let (mut fields, mut clips) = (Vec::<(String, T)>::new(), Vec::new());
        for name in field.0 {
            // Samples to predict have none.
            if name == "target" && data.field(&name).is_err() {
                continue;
            }
            ensure!(find(&fields, &name).is_err(), key = "field", "`{name}` appears twice");
            let field =
                data.field_mut(&name).map_err(|error| Error::config("field", error.message))?;
            ensure!(field.dtype.is_some(), key = "field", "`{name}` is text");
            let config = config::parse(&own)
                .map_err(|error| with_shared_keys(error, probability.is_some()))?;
            let frames = (T::BY_FRAME && clips::is_clip(field)).then(|| field.shape.remove(1));
            let transform = T::open(config, field)?;
            if let Some(frames) = frames {
                field.shape.insert(1, frames);
                clips.push(name.clone());
            }
            fields.push((name, transform));
        }
        if has_mask && let Some(&sides) = data.field("input")?.shape.last_chunk::<2>() {
            data.field_mut(MASK)?.shape = sides.into();
        }
        Ok(Self { fields, clips, probability, has_mask })
    }

    fn map_sample(&self, sample: &mut Sample, key: Key) -> Result<()> {
        for ((name, transform), nth) in self.fields.iter().zip(0..) {
            // An optional field may be absent.
            let Ok(tensor) = sample.tensor_mut(name) else { continue };
            let mut random = if nth == 0 { key } else { key.at(nth) }.stream();
            let before = tensor.shape.last_chunk().copied();
            if !self.probability.is_none_or(|probability| random.chance(probability)) {
                continue;
            }
            let change = |tensor: &mut Tensor, random: &mut Random| {
                Ok((transform.apply(tensor, random)?, transform.warp(tensor, random)?))
            };
            let (moved, warps) = match self.clips.contains(name) {
                true => clips::map_frames(tensor, &random, change)?,
                false => change(tensor, &mut random)?,
            };
            if name != "input" {
                continue;
            }
            if let Some(moved) = moved {
                if let Some(before) = before.filter(|_| self.has_mask) {
                    let sizes = [before, geometry::sides(tensor)?];
                    let mask = sample.tensor_mut(MASK);
                    mask.map_or(Ok(()), |mask| masks::follow(mask, moved, sizes))?;
                }
                moved.apply(sample)?;
            }
            warps.iter().try_for_each(|warp| warp.follow(sample, self.has_mask))?;
        }
        Ok(())
    }

    fn map_batch(&self, batch: &mut Batch, _key: Key) -> Result<()> {
        let apply = |(name, it): &(String, T)| it.apply_to_batch(batch.tensor_mut(name)?);
        self.fields.iter().try_for_each(apply)
    }

    fn build(&self, graph: &Graph) -> Result<()> {
        self.fields.iter().try_for_each(|(name, transform)| {
            graph.output(name, transform.apply_in_graph(graph, graph.input(name)?)?)
        })
    }
}

/// So that the host can suggest them for a misspelt key.
fn with_shared_keys(mut error: Error, has_probability: bool) -> Error {
    if error.message.starts_with("unknown field") {
        error.message = error.message.replace("there are no fields", "expected one of ");
        let comma = if error.message.ends_with('`') { ", " } else { "" };
        error.message +=
            &format!("{comma}`field`{}", if has_probability { ", `probability`" } else { "" });
    }
    error
}
