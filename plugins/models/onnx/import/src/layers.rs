//! Finds the layer of the user's model that a node came from, so that messages can name it.

use std::fmt;

use crate::proto;

pub struct Layer {
    /// As in `named_modules()`. It is empty for the model itself.
    path: String,
    /// Such as `DropPath`. Only `torch.export` records it.
    pub class: Option<String>,
    /// The PyTorch function, such as `rand_like`, unless the class is one of `torch.nn`.
    function: Option<String>,
}

impl Layer {
    pub fn of(node: &proto::Node) -> Option<Self> {
        Self::exported(node).or_else(|| Self::traced(&node.name))
    }

    /// Both lists run from the model down to the module, and end with an entry for the call.
    fn exported(node: &proto::Node) -> Option<Self> {
        let list = |key| {
            let text = proto::look_up(&node.metadata_props, key)?;
            Some(Vec::from_iter(text.split('\'').skip(1).step_by(2)))
        };
        let paths = list("pkg.torch.onnx.name_scopes")?;
        let classes = list("pkg.torch.onnx.class_hierarchy")?;
        let (&[.., path, _], &[.., class, call]) = (&paths[..], &classes[..]) else { return None };
        // A node that the exporter added itself has a placeholder with no dot for a class.
        let (package, class) = class.rsplit_once('.')?;
        let function = call.split('.').nth(1).filter(|_| !package.starts_with("torch.nn."));
        Some(Self {
            path: path.to_owned(),
            class: Some(class.to_owned()),
            function: function.map(str::to_owned),
        })
    }

    /// With `dynamo=False`, a node of `layer1.0.conv1` is named `/layer1/layer1.0/conv1/Conv`.
    fn traced(name: &str) -> Option<Self> {
        let mut scopes = name.strip_prefix('/')?.split('/').peekable();
        let mut parts = Vec::new();
        while let (Some(scope), Some(next)) = (scopes.next(), scopes.peek()) {
            if !next.strip_prefix(scope).is_some_and(|rest| rest.starts_with('.')) {
                parts.push(scope);
            }
        }
        Some(Self { path: parts.join("."), class: None, function: None })
    }
}

impl fmt::Display for Layer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(function) = &self.function {
            write!(f, "`{function:.80}` in ")?;
        }
        match (&*self.path, &self.class) {
            ("", None) => write!(f, "the model's `forward`"),
            ("", Some(class)) => write!(f, "`{class:.80}.forward`"),
            (path, None) => write!(f, "layer `{path:.200}`"),
            (path, Some(class)) => write!(f, "layer `{path:.200}` ({class:.80})"),
        }
    }
}

/// Where a node is, for a message: its layer, or else its name.
pub fn location(layer: Option<&Layer>, node: &str) -> String {
    layer.map_or_else(|| format!("`{node:.80}`"), Layer::to_string)
}
