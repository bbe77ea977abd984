//! Joins a file's inputs to the fields of the data, and names its outputs.

use std::collections::{BTreeMap, BTreeSet, HashSet};

use trainer_sdk::prelude::*;

use crate::call::{Item, size};
use crate::stored::Format;
use crate::{Config, listed, proto};

struct Input {
    name: String,
    /// The field that the config gives it.
    field: Option<String>,
    format: Format,
    /// `None` where a size is free, and if even the number of axes is.
    shape: Option<Vec<Option<usize>>>,
}

pub struct Ports {
    inputs: Vec<Input>,
    /// Each one's name in the file, and in the run.
    outputs: Vec<(String, String)>,
}

impl Ports {
    pub fn new(graph: &proto::Graph, config: &Config) -> Result<Self> {
        let stored: HashSet<_> = graph.initializer.iter().map(|tensor| &tensor.name).collect();
        let inputs: Vec<_> = graph.input.iter().filter(|it| !stored.contains(&it.name)).collect();
        let outputs: Vec<_> = graph.output.iter().collect();
        ensure!(!outputs.is_empty(), "it has no output");
        check_names("inputs", &config.inputs, &inputs)?;
        check_names("outputs", &config.outputs, &outputs)?;

        let inputs = inputs.iter().map(|&given| {
            let (format, shape) = declared(given)?;
            let (name, field) = (given.name.clone(), config.inputs.get(&given.name).cloned());
            Ok(Input { name, field, format, shape })
        });
        let outputs = outputs.iter().map(|&given| {
            declared(given)?;
            let usual = if graph.output.len() == 1 { "output" } else { &given.name };
            let name = config.outputs.get(&given.name).map_or(usual, String::as_str);
            Ok((given.name.clone(), name.to_owned()))
        });
        Ok(Self {
            inputs: inputs.collect::<Result<_>>()?,
            outputs: outputs.collect::<Result<_>>()?,
        })
    }

    pub fn sources(&self) -> impl Iterator<Item = &str> {
        self.outputs.iter().map(|(source, _)| &**source)
    }

    pub fn output_names(&self) -> impl Iterator<Item = &str> {
        self.outputs.iter().map(|(_, name)| &**name)
    }

    /// The field that each input reads.
    fn fields(&self, graph: &Graph) -> Vec<&str> {
        let is_alone = self.inputs.len() == 1;
        let fields = self.inputs.iter().map(|Input { name, field, .. }| {
            let usual = if is_alone && !graph.has_input(name) { "input" } else { name };
            field.as_deref().unwrap_or(usual)
        });
        fields.collect()
    }

    /// All the fields that go into the inputs, each once.
    pub fn fields_read(&self, graph: &Graph) -> BTreeSet<String> {
        let parts = |field: &str| match padded(graph, field) {
            Some(name) => vec![name.to_owned(), format!("{name}.lengths")],
            None => vec![field.to_owned()],
        };
        self.fields(graph).into_iter().flat_map(parts).collect()
    }

    fn values<'g>(&self, graph: &'g Graph) -> Result<Vec<Value<'g>>> {
        let values = self.inputs.iter().zip(self.fields(graph)).map(|(input, field)| {
            padded(graph, field)
                .map_or_else(|| graph.input(field), |it| mask_of(graph, it))
                .map_err(|error| {
                    let name = &input.name;
                    Error::config(
                        "inputs",
                        format!("set `inputs` to give `{name}` a field: {error}"),
                    )
                })
        });
        values.collect()
    }

    /// The one size of batch that the file takes, if this micro-batch has another.
    pub fn fixed_batch(&self, graph: &Graph) -> Result<Option<usize>> {
        let differing = self.inputs.iter().zip(self.values(graph)?).find_map(|(input, value)| {
            let fixed = (*input.shape.as_ref()?.first()?)?;
            (fixed > 0 && value.size(0).ok()? != fixed).then_some(fixed)
        });
        Ok(differing)
    }

    pub fn read<'g>(&'g self, graph: &'g Graph) -> Result<Vec<(&'g str, Item<'g>)>> {
        let each = self.inputs.iter().zip(self.values(graph)?).map(|(input, value)| {
            let value =
                input.fit(value).map_err(|it| it.at(format_args!("input `{}`", input.name)));
            Ok((&*input.name, Item::Live(value?)))
        });
        each.collect()
    }
}

impl Input {
    fn fit<'g>(&self, field: Value<'g>) -> Result<Value<'g>> {
        let value = match (self.format, field.dtype()) {
            (Format::Bool, _) => field.ne(0)?,
            (Format::Float, _) => field.float()?,
            (format, DType::Float32) => {
                bail!("it takes {}, but its field is float32", format.dtype())
            }
            (format, _) => field.cast(format.dtype())?,
        };
        let (Some(wanted), given) = (&self.shape, value.shape()) else { return Ok(value) };
        let fits = |(wanted, given): (&Option<usize>, &usize)| wanted.is_none_or(|it| it == *given);
        if wanted.len() == given.len() && wanted.iter().zip(&given).all(fits) {
            return Ok(value);
        }
        // A table's row can be laid out in any shape.
        let sample = wanted.iter().skip(1).copied().collect::<Option<Vec<_>>>();
        if let (Some(sample), &[batch, _]) = (sample, &given[..])
            && let Ok(shaped) = value.reshape(&[vec![batch], sample].concat())
            && wanted.first().is_some_and(|first| fits((first, &batch)))
        {
            return Ok(shaped);
        }
        let sizes = wanted.iter().map(|size| size.map_or("any".into(), |it| it.to_string()));
        bail!(
            "the file takes [{}], and the data gives {given:?}. Export with an example of that \
             shape, and name each dimension that varies in `dynamic_shapes`",
            sizes.collect::<Vec<_>>().join(", ")
        )
    }
}

/// For `NAME.present`, where the host gives only `NAME.lengths`: that name.
fn padded<'a>(graph: &Graph, field: &'a str) -> Option<&'a str> {
    let name = field.strip_suffix(".present").filter(|_| !graph.has_input(field))?;
    graph.has_input(&format!("{name}.lengths")).then_some(name)
}

/// `[batch, length]`: 1 where a field's first axis is not padding.
fn mask_of<'g>(graph: &'g Graph, name: &str) -> Result<Value<'g>> {
    let places = (0..graph.input(name)?.size(1)? as i64).collect();
    let lengths = graph.input(&format!("{name}.lengths"))?.slice(1, 0..1)?;
    graph.constant(Tensor::vector(places))?.lt(lengths)
}

fn check_names(
    key: &str,
    given: &BTreeMap<String, String>,
    known: &[&proto::ValueInfo],
) -> Result<()> {
    let names = || known.iter().map(|it| &it.name);
    match given.keys().find(|name| names().all(|known| known != *name)) {
        Some(name) => bail!(key = key, "its {key} are {}, and not `{name}`", listed(names())),
        None => Ok(()),
    }
}

fn declared(port: &proto::ValueInfo) -> Result<(Format, Option<Vec<Option<usize>>>)> {
    let read = || {
        let Some(tensor) = port.r#type.as_ref().and_then(|it| it.tensor_type.as_ref()) else {
            bail!("an input or output that is not a tensor is not supported")
        };
        let format = Format::from_code(tensor.elem_type.into())?;
        ensure!(format != Format::Double, "float64 is not supported; export the model in float32");
        let sizes = |shape: &proto::Shape| -> Result<Vec<_>> {
            let fixed = shape.dim.iter().map(|it| it.dim_value.filter(|size| *size >= 0));
            fixed.map(|it| it.map(size).transpose()).collect()
        };
        Ok((format, tensor.shape.as_ref().map(sizes).transpose()?))
    };
    read().map_err(|error| error.at(format_args!("`{}`", port.name)))
}
