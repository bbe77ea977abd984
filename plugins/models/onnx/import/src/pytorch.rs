//! The metadata about the original model that PyTorch's exporters leave in a file.

use std::collections::{HashMap, HashSet};

use crate::nodes::BATCH_NORM;
use crate::proto;

pub enum Source {
    /// Through `torch.export`, which is the default.
    Exported(Signature),
    /// With `dynamo=False`. Every initializer that has a name is from the state dict.
    Traced,
    Unknown,
}

/// The model's state dict, with all that the exporter then left out.
#[derive(Default)]
pub struct Signature {
    pub entries: Vec<Entry>,
    /// The buffers that the model's `forward` changes.
    pub changed: Vec<String>,
    /// Tensors of the model that are not in the dictionary.
    pub unsaved: HashSet<String>,
}

pub struct Entry {
    pub name: String,
    /// What a [`Trace`] calls it.
    pub argument: String,
    pub is_parameter: bool,
}

impl Source {
    pub fn new(producer: &str, graph: &proto::Graph) -> Self {
        const KEY: &str = "pkg.torch.export.ExportedProgram.graph_signature";
        match proto::look_up(&graph.metadata_props, KEY).map(Signature::parse) {
            Some(signature) if !signature.entries.is_empty() => Self::Exported(signature),
            _ if producer == "pytorch" => Self::Traced,
            _ => Self::Unknown,
        }
    }
}

impl Signature {
    /// Its lines read `p_fc_weight: PARAMETER target='fc.weight'`.
    fn parse(text: &str) -> Self {
        let mut signature = Self::default();
        for line in text.lines() {
            let Some((argument, rest)) = line.split_once(": ") else { continue };
            let Some((kind, rest)) = rest.split_once(" target='") else { continue };
            let Some((name, rest)) = rest.rsplit_once('\'') else { continue };
            let (name, argument) = (name.to_owned(), argument.to_owned());
            match (kind, rest) {
                ("PARAMETER", _) | ("BUFFER", " persistent=True") => {
                    let is_parameter = kind == "PARAMETER";
                    signature.entries.push(Entry { name, argument, is_parameter });
                }
                ("BUFFER" | "CONSTANT_TENSOR", _) => _ = signature.unsaved.insert(name),
                ("BUFFER_MUTATION", _) => signature.changed.push(name),
                _ => {}
            }
        }
        signature
    }
}

/// The call in PyTorch that a node came from. It is empty unless the source is `Exported`.
#[derive(Default)]
pub struct Trace {
    /// Such as `aten.embedding.default`.
    function: String,
    arguments: Vec<String>,
    /// The module that made the call, such as `encoder.words`.
    pub module: String,
    /// Its line of Python calls `detach_()`, which the exporter drops.
    has_lost_detach: bool,
    /// It is a plain `clone()`, in a function whose lines the file does not have.
    pub is_hidden_clone: bool,
}

impl Trace {
    pub fn read(node: &proto::Node) -> Self {
        let note = |key| proto::look_up(&node.metadata_props, key);
        let parse = || {
            let call = note("pkg.torch.onnx.fx_node")?.split_once("[target=torch.ops.")?.1;
            let (function, rest) = call.split_once("](args = (")?;
            let arguments = rest.rsplit_once("), kwargs")?.0.split(',').take(16);
            // A list of quoted names, which ends with the module's and the node's own.
            let module = note("pkg.torch.onnx.name_scopes")?.rsplit('\'').nth(3)?;
            let arguments = arguments.map(|it| it.trim_matches([' ', '%']).to_owned()).collect();
            let lines = note("pkg.torch.onnx.stack_trace").unwrap_or_default();
            let has_lost_detach = lines.contains(".detach_()");
            Some(Self {
                function: function.into(),
                arguments,
                module: module.into(),
                has_lost_detach,
                is_hidden_clone: function == "aten.clone.default"
                    && rest.ends_with("kwargs = {})")
                    && !["clone", "dropout"].iter().any(|call| lines.contains(call)),
            })
        };
        parse().unwrap_or_default()
    }

    /// The exporter clears `training_mode` when nothing reads the new statistics.
    pub fn is_training_batch_norm(&self) -> bool {
        self.function.contains("batch_norm") && self.takes("True")
    }

    /// The row of an embedding that gets no gradient.
    pub fn padding_index(&self) -> Option<i64> {
        self.arguments.get(2).filter(|_| self.function == "aten.embedding.default")?.parse().ok()
    }

    pub fn is_bernoulli(&self) -> bool {
        self.function == "aten.bernoulli.p"
    }

    /// What the call did in PyTorch, and its nodes do not.
    pub fn what_is_lost(&self) -> Option<&'static str> {
        let has_statistics = self.arguments.get(3).is_some_and(|mean| mean != "None");
        if self.has_lost_detach {
            Some("the exporter has dropped its `detach_()`; write `x = x.detach()`, which it keeps")
        } else if self.function == "aten.instance_norm.default"
            && has_statistics
            && self.takes("True")
        {
            Some("the exporter has dropped its running statistics; use track_running_stats=False")
        } else {
            None
        }
    }

    pub fn is_detach(&self) -> bool {
        self.function == "aten.detach.default"
    }

    pub fn takes(&self, argument: &str) -> bool {
        self.arguments.iter().any(|it| it == argument)
    }
}

/// A batch norm that is called again gets the statistics that its last call left. This gives it
/// the buffers, which evaluation needs.
pub fn rewire_batch_norms(nodes: &mut [proto::Node]) {
    let mut buffers = HashMap::<String, String>::new();
    for node in nodes {
        // The inputs and outputs that come before the statistics.
        let (inputs, outputs) = match &*node.op_type {
            BATCH_NORM => (3, 1),
            "Identity" if Trace::read(node).is_training_batch_norm() => (0, 0),
            _ => continue,
        };
        for name in node.input.iter_mut().skip(inputs) {
            *name = buffers.get(name).unwrap_or(name).clone();
        }
        let results = node.output.iter().skip(outputs).cloned();
        buffers.extend(results.zip(node.input.iter().skip(inputs).cloned()));
    }
}

/// Tracing for inference deduplicates equal weights: it keeps one, and makes each other an
/// `Identity` of it. This removes those nodes, and returns each name with the one kept.
pub fn take_deduplicated(graph: &mut proto::Graph) -> Vec<(String, String)> {
    let stored: HashSet<_> = graph.initializer.iter().map(|tensor| &tensor.name).collect();
    let is_deduplicated = |node: &mut proto::Node| match (&node.input[..], &node.output[..]) {
        ([kept], [_]) => {
            node.op_type == "Identity" && stored.contains(kept) && !node.name.contains('/')
        }
        _ => false,
    };
    let nodes = graph.node.extract_if(.., is_deduplicated);
    nodes.map(|mut node| (node.output.remove(0), node.input.remove(0))).collect()
}

/// Whether tracing generated the name, for something that it computed from weights.
pub fn is_generated_name(name: &str) -> bool {
    name.contains("::") || name.trim_start_matches("val_").bytes().all(|it| it.is_ascii_digit())
}
