//! Launches the kernel of a chain of elementwise instructions.

use trainer_core::Result;
use trainer_graph::Chain;

use super::Compiler;
use crate::chain_source::{is_repeated, source, streams};
use crate::modules::KernelName;
use crate::operation::{Call, Launch};
use crate::slice::Slice;

impl Compiler<'_> {
    pub(crate) fn chain(&mut self, chain: &Chain) -> Result<()> {
        let launch = Launch::over(KernelName::Generated(source(chain)), chain.count);
        let key = Slice::at(self.target.fixtures.key, size_of::<u64>());
        let mut launch = launch.count(chain.count).reads(key);
        for load in &chain.loads {
            launch = launch.reads(self.at(load));
            if is_repeated(load, chain) {
                launch = launch.count(load.run).count(load.count);
            }
        }
        let launch = streams(chain).fold(launch, |launch, (_, stream)| launch.value(stream));
        let launch = chain.stores().fold(launch, |launch, store| launch.writes(self.at(&store)));
        self.push(Call::Launch(launch))
    }
}
