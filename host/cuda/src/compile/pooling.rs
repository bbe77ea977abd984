//! Pooling and its gradients.

use trainer_core::Result;
use trainer_core::op::Pool;
use trainer_graph::{Kernel, Windows};

use super::convolution::windows_argument;
use super::{Compiler, variant};
use crate::modules::Family;
use crate::operation::Launch;
use crate::slice::Typed;

impl Compiler<'_> {
    pub(super) fn pooling(
        &mut self,
        kernel: &Kernel,
        windows: &Windows,
        from: &[Typed],
        to: Typed,
    ) -> Result<()> {
        let (name, function) = match *kernel {
            Kernel::Pool(function, _) => ("pool", Some(function)),
            Kernel::MaxPoolGradient(_) => ("max_pool_gradient", None),
            _ => ("average_pool_gradient", None),
        };
        let (kernel, lanes) =
            variant(Family::Windows, name, windows.channels, &[&[to], from].concat());
        let launch = Launch::over(kernel, to.count() / lanes)
            .on(&[to], from)
            .value(windows_argument(windows, [1, 1])?);
        self.launch(
            function
                .into_iter()
                .fold(launch, |launch, it| launch.value(u32::from(it == Pool::Max))),
        );
        Ok(())
    }
}
