//! Makes a plan ready to launch: compiled, with its memory and its inputs in place.

use std::rc::Rc;

use bytemuck::cast_slice;
use trainer_core::{Batch, Key, Result, ensure, with_elements};
use trainer_graph::Plan;

use super::{Cuda, Stage};
use crate::compile::Target;
use crate::compile::program::{Compiled, pack_constants};
use crate::driver::{Address, Memory};
use crate::program::{Program, Sequence};

impl Cuda {
    pub(super) fn with_target<T>(
        &self,
        constants: &[Address],
        compile: impl FnOnce(Target) -> T,
    ) -> T {
        let cudnn = self.context.cudnn.as_ref();
        let choose = |graph: &_| cudnn.map_or(Ok(None), |cudnn| cudnn.choose(graph));
        let supports = |gemm: &_| self.context.blas.supports(gemm, &self.settings.limits);
        let (fixtures, precision) = (self.fixtures, self.settings.precision);
        compile(Target { fixtures, constants, precision, choose: &choose, supports: &supports })
    }

    fn compile(&mut self, plan: &Plan) -> Result<Rc<Program>> {
        let (bytes, mut constants) = pack_constants(plan);
        let memory = Memory::new(bytes.len())?;
        self.transfer.upload_large(&self.context.stream, memory.address, &bytes)?;
        constants.iter_mut().for_each(|start| *start += memory.address);
        let compiled = self
            .with_target(&constants, |it| Compiled::new(it, plan, &self.layout, &self.buckets))?;
        compiled.operations().try_for_each(|it| it.prepare(&self.context.modules))?;
        Ok(Rc::new(Program {
            prologue: Sequence::new(compiled.prologue),
            forward: Sequence::new(compiled.forward),
            backward: compiled.backward.into_iter().map(Sequence::new).collect(),
            scratch_bytes: compiled.scratch_bytes,
            constants,
            _memory: memory,
        }))
    }

    pub(super) fn program(&mut self, plan: &Plan) -> Result<Rc<Program>> {
        if let Some(program) = self.programs.get(&plan.id()) {
            return Ok(program.clone());
        }
        let program = self.compile(plan)?;
        if !plan.is_standalone() {
            self.programs.insert(plan.id(), program.clone());
        }
        Ok(program)
    }

    /// All that comes before a plan's first kernel.
    pub(super) fn stage(&mut self, plan: &Plan, batch: &Batch, key: Key) -> Result<Rc<Program>> {
        ensure!(plan.fits(&self.layout), "the plan was made for another layout");
        (self.stage, self.prepared) = (Stage::Idle, None);
        let program = self.program(plan)?;
        if self.arena.at_least(plan.arena_bytes())?
            | self.scratch.at_least(program.scratch_bytes)?
        {
            *self.era.get_mut() += 1;
        }

        let mut parts = vec![(self.fixtures.key, bytemuck::bytes_of(&key.0))];
        for upload in plan.uploads() {
            let bytes =
                with_elements!(&upload.source(batch)?.elements, values => cast_slice(values));
            parts.push((self.address(&program, &upload.buffer), bytes));
        }
        self.transfer.upload(&self.context.stream, &parts).map(|()| program)
    }
}
