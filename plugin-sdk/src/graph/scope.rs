//! Parts of a graph in which the same layers declare other kinds of variable.

use trainer_core::graph::{Follow, Init, Rule, Variable, VariableKind};

use super::Graph;
use crate::{Result, ensure};

#[derive(Debug, Default, PartialEq)]
pub(super) enum Scope {
    #[default]
    Plain,
    Frozen,
    Following {
        prefix: String,
        momentum: f32,
    },
}

impl Scope {
    pub fn name(&self, given: &str) -> String {
        match self {
            Self::Following { prefix, .. } => format!("{prefix}{given}"),
            _ => given.to_owned(),
        }
    }

    /// What a layer's variable is in this scope, and the rule that it gains.
    pub fn recast(&self, mut variable: Variable) -> (Variable, Option<Rule>) {
        let is_parameter = variable.kind == VariableKind::Parameter;
        match *self {
            Self::Frozen if is_parameter => variable.kind = VariableKind::Frozen,
            Self::Following { momentum, .. } => {
                let own_name = self.name(&variable.name);
                let source = std::mem::replace(&mut variable.name, own_name);
                if variable.init != Init::Count {
                    variable.init = Init::Copy(source.clone());
                }
                if is_parameter {
                    variable.kind = VariableKind::Buffer;
                    return (variable, Some(Rule::Follow(Follow { variable: source, momentum })));
                }
            }
            _ => {}
        }
        (variable, None)
    }
}

impl Graph {
    /// Builds a part that nothing changes: its parameters are frozen, and batch norm and dropout
    /// act as they do in evaluation.
    pub fn frozen_part<T>(&self, build: impl FnOnce() -> Result<T>) -> Result<T> {
        self.within(Scope::Frozen, build)
    }

    /// Builds layers a second time, on a moving average of their parameters, such as a teacher or
    /// a target network. Each variable gets `prefix` before its name and starts as its original.
    /// At each step a parameter's copy moves by `momentum` toward it, and no gradient reaches it.
    ///
    /// ```
    /// use trainer_sdk::prelude::*;
    ///
    /// # fn main() -> Result<()> {
    /// let graph = Graph::new(Mode::Train, vec![("input".into(), TensorType::float([4, 8]))]);
    /// let network = || nn::linear(graph.input("input")?, "layer", 2);
    /// let (student, teacher) = (network()?, graph.following("teacher.", 0.01, network)?);
    /// graph.output("output", (student - teacher)?)?;
    /// assert!(graph.finish().variable("teacher.layer.weight").is_ok());
    /// # Ok(())
    /// # }
    /// ```
    pub fn following<T>(
        &self,
        prefix: &str,
        momentum: f32,
        build: impl FnOnce() -> Result<T>,
    ) -> Result<T> {
        self.within(Scope::Following { prefix: prefix.to_owned(), momentum }, build)
    }

    fn within<T>(&self, scope: Scope, build: impl FnOnce() -> Result<T>) -> Result<T> {
        let is_outermost = *self.scope.borrow() == Scope::Plain;
        ensure!(is_outermost, "frozen and following parts cannot be inside one another");
        self.scope.replace(scope);
        let built = build();
        self.scope.take();
        built
    }
}
