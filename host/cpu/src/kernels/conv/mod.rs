//! Convolution and its gradients, each in the way that suits its shape.

mod depthwise;
mod product;
#[cfg(test)]
mod tests;
mod winograd;

use trainer_core::Result;
use trainer_graph::Convolution;

use self::winograd::Winograd;
use super::Workspace;
use crate::dispatcher::Dispatcher;

pub(super) struct Convolver<'a> {
    pub dispatcher: &'a Dispatcher,
    pub workspace: &'a mut Workspace,
    pub conv: Convolution,
}

/// Calls the function of that name, of the way that suits the convolution.
macro_rules! dispatch {
    ($pass:ident($on:ident, $($argument:expr),*)) => {
        match Winograd::choose(&$on.conv) {
            Some(winograd) => winograd.$pass($on, $($argument),*),
            None if depthwise::suits(&$on.conv) => depthwise::$pass($on, $($argument),*),
            None => product::$pass($on, $($argument),*),
        }
    };
}

impl Convolver<'_> {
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
