//! Convolution and its gradients, each in the way that suits its shape.

mod depthwise;
mod product;
#[cfg(test)]
mod tests;
mod winograd;

use trainer_core::Result;
use trainer_graph::Convolution;

pub(super) use self::depthwise::Pairs;
use self::winograd::Winograd;
use super::Workspace;
use crate::dispatcher::Dispatcher;
use crate::gemm::{Epilogue, Output};

pub(super) struct Convolver<'a> {
    pub dispatcher: &'a Dispatcher,
    pub workspace: &'a mut Workspace,
    pub conv: Convolution,
}

/// Calls the function of that name, of the way that suits the convolution.
macro_rules! dispatch {
    ($pass:ident($on:ident, $($argument:expr),*)) => {
        match Winograd::choose(&$on.conv) {
            _ if $on.workspace.multiplier.is_paired => product::$pass($on, $($argument),*),
            Some(winograd) => winograd.$pass($on, $($argument),*),
            None if depthwise::suits(&$on.conv) => depthwise::$pass($on, $($argument),*),
            None => product::$pass($on, $($argument),*),
        }
    };
}

/// Whether the forward pass is one matmul with a dense result, which can have an epilogue.
pub(super) fn is_one_matmul(conv: &Convolution) -> bool {
    conv.groups == 1 && Winograd::choose(conv).is_none()
}

impl Convolver<'_> {
    /// For a convolution that [`is_one_matmul`].
    pub fn forward_then(
        self,
        inputs: [&[f32]; 2],
        bias: Option<&[f32]>,
        output: &Output,
        epilogue: Option<Epilogue>,
    ) -> Result<()> {
        product::forward_then(self, inputs, bias, output, epilogue)
    }

    /// For a convolution that [`is_one_matmul`].
    pub fn input_gradient_into(self, inputs: [&[f32]; 2], output: &mut Output) -> Result<()> {
        product::input_gradient_into(self, inputs, output)
    }

    pub fn forward(
        self,
        images: &[f32],
        weight: &[f32],
        bias: Option<&[f32]>,
        output: &mut [f32],
    ) -> Result<()> {
        dispatch!(forward(self, [images, weight], bias, output))
    }

    pub fn input_gradient(
        self,
        gradient: &[f32],
        weight: &[f32],
        output: &mut [f32],
    ) -> Result<()> {
        dispatch!(input_gradient(self, [gradient, weight], output))
    }

    pub fn weight_gradient(
        self,
        gradient: &[f32],
        images: &[f32],
        output: &mut [f32],
    ) -> Result<()> {
        dispatch!(weight_gradient(self, [gradient, images], output))
    }
}
