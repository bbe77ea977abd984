//! A file's nodes: those that its outputs need, each with the rule of its operator.

use std::collections::{BTreeMap, HashSet};

use trainer_sdk::prelude::*;

use crate::layers::{Layer, location};
use crate::operators::{self, Rule};
use crate::pytorch::Trace;
use crate::stored::{Origin, Stored};
use crate::{first_few, proto};

/// It has no rule, since its branches are nodes themselves.
pub const IF: &str = "If";
pub const BATCH_NORM: &str = "BatchNormalization";

pub struct Node {
    pub name: String,
    pub operator: String,
    pub rule: Option<Rule>,
    /// A name is empty where an input is left out, and where nothing reads an output.
    pub inputs: Vec<String>,
    pub outputs: Vec<String>,
    attributes: Vec<(String, Attribute)>,
    pub trace: Trace,
    layer: Option<Layer>,
    /// Whether it is a batch norm that uses its input's statistics in training.
    pub uses_batch_stats: bool,
    /// What all of its result is outside training, if it is part of a dropout.
    pub in_evaluation: Option<f32>,
}

pub enum Attribute {
    Int(i64),
    Float(f32),
    Text(String),
    Ints(Vec<i64>),
    Floats(Vec<f32>),
    Texts(Vec<String>),
    Tensor(Tensor),
    Branch(Branch),
}

pub struct Branch {
    pub nodes: Vec<Node>,
    pub outputs: Vec<String>,
}

impl Node {
    pub fn attribute(&self, name: &str) -> Option<&Attribute> {
        self.attributes.iter().find(|(other, _)| other == name).map(|(_, value)| value)
    }

    pub fn input(&self, nth: usize) -> &str {
        self.inputs.get(nth).map_or("", String::as_str)
    }

    pub fn location(&self) -> String {
        location(self.layer.as_ref(), &self.name)
    }

    /// Puts the user's layer, or else the node's name, before the message.
    pub fn locate(&self, error: Error) -> Error {
        match &self.layer {
            Some(layer) if layer.class.is_some() => error.at(layer),
            Some(layer) => error.at(format_args!("{} in {layer}", self.operator)),
            None => error.at(format_args!("{} `{:.200}`", self.operator, self.name)),
        }
    }
}

/// Refuses all unsupported operators at once.
pub fn read(graph: proto::Graph, origin: Origin) -> Result<Vec<Node>> {
    let mut reader = Reader { origin, needed: HashSet::new(), unsupported: BTreeMap::new() };
    let read = reader.branch(graph)?;
    let lines = reader
        .unsupported
        .iter()
        .map(|(what, nodes)| format!("{what} at {}", first_few(nodes.iter().rev().cloned())));
    ensure!(
        reader.unsupported.is_empty(),
        "these operators are not supported: {}",
        lines.collect::<Vec<_>>().join("; ")
    );
    Ok(read.nodes)
}

/// Walks from the outputs back.
struct Reader<'a> {
    origin: Origin<'a>,
    needed: HashSet<String>,
    /// The locations of the nodes, by operator.
    unsupported: BTreeMap<String, Vec<String>>,
}

impl Reader<'_> {
    fn branch(&mut self, graph: proto::Graph) -> Result<Branch> {
        let outputs: Vec<_> = graph.output.into_iter().map(|it| it.name).collect();
        self.needed.extend(outputs.iter().cloned());
        let mut nodes = Vec::new();
        for node in graph.initializer.into_iter().map(as_constant).chain(graph.node).rev() {
            nodes.extend(self.node(node)?);
        }
        nodes.reverse();
        Ok(Branch { nodes, outputs })
    }

    fn node(&mut self, mut given: proto::Node) -> Result<Option<Node>> {
        // Before `training_mode`, further outputs marked a batch norm as training.
        let gives_more = given.output.iter().skip(1).any(|name| !name.is_empty());
        given.output.iter_mut().filter(|name| !self.needed.contains(*name)).for_each(String::clear);
        let Some(first) = given.output.iter().find(|name| !name.is_empty()) else {
            return Ok(None);
        };
        let name = if given.name.is_empty() { first } else { &given.name }.clone();
        self.needed.extend(given.input.iter().filter(|name| !name.is_empty()).cloned());
        let layer = Layer::of(&given);
        let rule = match rule_of(&given) {
            Ok(rule) => rule,
            Err(what) => {
                self.unsupported.entry(what).or_default().push(location(layer.as_ref(), &name));
                return Ok(None);
            }
        };

        let trace = Trace::read(&given);
        let is_marked = given.attribute.iter().any(|it| it.name == "training_mode" && it.i != 0);
        let uses_batch_stats = given.op_type == BATCH_NORM
            && (is_marked || gives_more || trace.is_training_batch_norm());
        let proto::Node { op_type: operator, input: inputs, output: outputs, .. } = given;
        let attributes = Vec::new();
        let mut node = Node {
            name,
            operator,
            rule,
            inputs,
            outputs,
            attributes,
            trace,
            layer,
            uses_batch_stats,
            in_evaluation: None,
        };
        for attribute in given.attribute {
            let name = attribute.name.clone();
            let value = self.attribute(attribute).map_err(|error| node.locate(error.at(&name)))?;
            node.attributes.push((name, value));
        }
        Ok(Some(node))
    }

    fn attribute(&mut self, given: proto::Attribute) -> Result<Attribute> {
        let text = |bytes: &Vec<u8>| String::from_utf8_lossy(bytes).into_owned();
        Ok(match (given.r#type, given.t, given.g) {
            (1, ..) => Attribute::Float(given.f),
            (2, ..) => Attribute::Int(given.i),
            (3, ..) => Attribute::Text(text(&given.s)),
            (4, Some(tensor), _) => Attribute::Tensor(Stored::new(*tensor, self.origin)?.read()?),
            (5, _, Some(graph)) => Attribute::Branch(self.branch(*graph)?),
            (6, ..) => Attribute::Floats(given.floats),
            (7, ..) => Attribute::Ints(given.ints),
            (8, ..) => Attribute::Texts(given.strings.iter().map(text).collect()),
            (other, ..) => bail!("an attribute of type {other} is not supported"),
        })
    }
}

/// The error says what is not supported. An unknown attribute could change the meaning.
fn rule_of(node: &proto::Node) -> Result<Option<Rule>, String> {
    let name = &node.op_type;
    let (attributes, rule) = match operators::all().find(|(other, ..)| other == name) {
        _ if !proto::is_standard(&node.domain) => {
            return Err(format!("{:.80}.{name:.80}", node.domain));
        }
        Some(&(_, attributes, rule)) => (attributes, Some(rule)),
        None if name == IF => ("then_branch else_branch", None),
        None => return Err(format!("{name:.80}")),
    };
    match node.attribute.iter().find(|it| attributes.split(' ').all(|known| known != it.name)) {
        Some(unknown) => Err(format!("{name} with `{:.80}`", unknown.name)),
        None => Ok(rule),
    }
}

/// A branch has no variables of its own.
fn as_constant(tensor: proto::Tensor) -> proto::Node {
    let (output, t) = (vec![tensor.name.clone()], Some(tensor.into()));
    let value = proto::Attribute { name: "value".into(), r#type: 4, t, ..Default::default() };
    proto::Node { op_type: "Constant".into(), output, attribute: vec![value], ..Default::default() }
}
