//! A model that hands over whatever graph its table spells out, with none of the SDK's checks. It
//! takes any key, and the schema that it gives is a part of the file, for tests to change.
#![cfg(target_arch = "wasm32")]

use std::sync::OnceLock;

use serde::Deserialize;
use trainer_sdk::abi::worlds::imports::trainer::plugin::types as wit;
use trainer_sdk::abi::worlds::model;

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum Node {
    Input(String),
    Parameter(Vec<u32>),
    /// A shape, and the int64 elements.
    Constant(Vec<u32>, Vec<i64>),
    /// The operation, and its inputs.
    Apply(serde_json::Value, Vec<u32>),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Forged {
    nodes: Vec<Node>,
    /// By default the last node.
    output: Option<u32>,
    /// The last node comes this many more times.
    repeats: usize,
}

static FORGED: OnceLock<Forged> = OnceLock::new();

impl model::exports::trainer::plugin::model::Guest for Forged {
    fn schema() -> String {
        r#"{"type": "object", "properties": {"nods": {"description": "\u001b[2J"}},
            "examples": [{"Read": ["."], "Path": "."}]}"#
            .into()
    }

    fn open(config: String, _data: wit::Description) -> Result<(), wit::Error> {
        FORGED.get_or_init(|| serde_json::from_str(&config).unwrap());
        Ok(())
    }

    fn build(_: wit::Mode, _: Vec<(String, wit::TensorType)>) -> Result<wit::Graph, wit::Error> {
        let Self { nodes, output, repeats } = FORGED.get().unwrap();
        let all = nodes.iter().chain(nodes.last().into_iter().cycle().take(*repeats));
        let nodes: Vec<_> = all.enumerate().map(lower).collect();
        let outputs =
            vec![("output".into(), output.unwrap_or((nodes.len() as u32).wrapping_sub(1)))];
        Ok(wit::Graph { nodes, outputs, updates: Vec::new() })
    }
}

fn lower((at, node): (usize, &Node)) -> wit::Node {
    match node {
        Node::Input(name) => wit::Node::Input(name.clone()),
        Node::Parameter(shape) => wit::Node::Variable(wit::Variable {
            name: format!("weight{at}"),
            kind: wit::VariableKind::Parameter,
            shape: shape.clone(),
            init: wit::Init::Constant(0.5),
        }),
        Node::Constant(shape, values) => wit::Node::Constant(wit::Tensor {
            shape: shape.clone(),
            elements: wit::Elements::Int64(values.clone()),
        }),
        Node::Apply(op, inputs) => {
            wit::Node::Operation(wit::Operation { json: op.to_string(), inputs: inputs.clone() })
        }
    }
}

model::export!(Forged with_types_in model);
