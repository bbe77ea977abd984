//! Makes a plan ready to launch: compiled, with its memory and its inputs in place.

use std::rc::Rc;

use trainer_core::{Batch, Key, Result, ensure};
use trainer_graph::Plan;

use super::{Cuda, Stage};
use crate::Settings;
use crate::compile::program::{Compiled, pack_constants};
use crate::compile::{Fixtures, Target};
use crate::context::Context;
use crate::driver::{Address, Memory};
use crate::optimizer::Optimizer;
use crate::program::{Program, Sequence};
use crate::staging::{Staged, bytes_of};

impl Context {
    pub(super) fn with_target<T>(
        &self,
        (fixtures, settings): (Fixtures, &Settings),
        constants: &[Address],
        compile: impl FnOnce(Target) -> T,
    ) -> T {
        let choose = |graph: &_| self.cudnn.as_ref().map_or(Ok(None), |cudnn| cudnn.choose(graph));
        let supports = |gemm: &_| self.blas.supports(gemm, &settings.limits);
        let precision = settings.precision;
        compile(Target { fixtures, constants, precision, choose: &choose, supports: &supports })
    }
}

impl Cuda {
    pub(super) fn with_target<T>(
        &self,
        constants: &[Address],
        compile: impl FnOnce(Target) -> T,
    ) -> T {
        self.context.with_target((self.fixtures, &self.settings), constants, compile)
    }

    /// What they held is lost if either has to grow.
    pub(super) fn reserve(&mut self, arena_bytes: usize, scratch_bytes: usize) -> Result<()> {
        let has_grown = self.arena.at_least(arena_bytes)? | self.scratch.at_least(scratch_bytes)?;
        *self.era.get_mut() += u64::from(has_grown);
        Ok(())
    }

    fn compile(&mut self, plan: &Plan) -> Result<Rc<Program>> {
        let (bytes, mut constants) = pack_constants(plan.constants());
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
    pub(super) fn begin(
        &mut self,
        plan: &Plan,
        (batch, staged): (&Batch, Option<Staged>),
        key: Key,
    ) -> Result<Rc<Program>> {
        ensure!(plan.fits(&self.layout), "the plan was made for another layout");
        (self.stage, self.prepared) = (Stage::Idle, None);
        let program = self.program(plan)?;
        let Optimizer { arena_bytes, scratch_bytes, .. } = self.optimizer;
        self.reserve(
            plan.arena_bytes().max(arena_bytes),
            program.scratch_bytes.max(scratch_bytes),
        )?;

        let (mut parts, mut spans) =
            (vec![(self.fixtures.key, bytemuck::bytes_of(&key.0))], Vec::new());
        for upload in plan.uploads() {
            let (to, bytes) =
                (self.address(&program, &upload.buffer), bytes_of(upload.source(batch)?));
            match staged.as_ref().and_then(|it| it.span_of(upload.name())) {
                Some(span) if span.len() == bytes.len() => spans.push((to, span)),
                _ => parts.push((to, bytes)),
            }
        }
        self.transfer.upload(&self.context.stream, &parts)?;
        staged
            .map_or(Ok(()), |it| self.transfer.upload_staged(&self.context.stream, it, &spans))?;
        Ok(program)
    }
}
