//! A small model, and the loading of its starting weights.

use std::path::Path;
use std::sync::LazyLock;

use serde_json::json;
use trainer_base::Limits;
use trainer_core::graph::{CheckedGraph, Follow, Init, Node, Rule, Variable, VariableKind};
use trainer_core::{Form, Objective};
use trainer_graph::{Layout, LayoutSpec, Slot};
use trainer_weights::Pretrained;

/// It has a matrix, a vector, a counter, and another name for the vector.
pub fn layout(spec: &LayoutSpec) -> Layout {
    let mut graph = CheckedGraph::new(Vec::new());
    for (name, kind, shape, init) in [
        ("a", VariableKind::Parameter, vec![2, 3, 4], Init::Constant(0.0)),
        ("b", VariableKind::Parameter, vec![5], Init::Constant(0.0)),
        ("n", VariableKind::Buffer, vec![], Init::Count),
        ("tied", VariableKind::Buffer, vec![5], Init::Copy("b".into())),
    ] {
        graph.push(Node::Variable(Variable { name: name.into(), kind, shape, init })).unwrap();
    }
    graph.set_update("tied", Rule::Follow(Follow { variable: "b".into(), momentum: 1.0 })).unwrap();
    Layout::with(&graph, &Objective::new(Form::Graph).term("loss", 1.0, "count"), spec).unwrap()
}

/// The low four bits choose the keys of `model.weights`. Says whether the file was taken.
pub fn load(path: &Path, bits: u8) -> bool {
    static LAYOUT: LazyLock<Layout> = LazyLock::new(|| layout(&LayoutSpec::default()));
    let setting = json!({
        "path": "",
        "key": (bits & 1 != 0).then_some("nets.0"),
        "strict": bits & 2 == 0,
        "prefixes": if bits & 4 != 0 { json!({"module.": "", "x": "a"}) } else { json!({}) },
        "ignore": Vec::from_iter((bits & 8 != 0).then_some("*b")),
    });
    let setting: Pretrained = serde_json::from_value(setting).unwrap();
    let mut take = |slot: &Slot, values: &[f32]| {
        assert_eq!(values.len(), slot.buffer.count);
        assert!(!values.iter().any(|value| value.is_nan()));
        Ok(())
    };
    let io = Limits::default().io;
    let (is_taken, lines) = match setting.load(path, &LAYOUT, &mut take, io) {
        Ok(loaded) => (true, loaded.left),
        Err(rejection) => (false, [vec![rejection.why], rejection.lines].concat()),
    };
    assert!(!lines.concat().contains('\x1b'), "a file's escapes reach the terminal: {lines:?}");
    assert!(!is_taken || setting.types(path, &LAYOUT, io).is_ok());
    is_taken
}
