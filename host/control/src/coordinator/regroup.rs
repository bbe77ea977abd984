//! From one generation to the next: every member halts and says which state it holds; the most
//! advanced one copies it; the rest restore it from that copy. Failing that, all roll back to the
//! last verified state. Any rank may be lost at any point of this.
//!
//! A large state is neither digested nor copied for a lost rank, if its peers are all at the committed
//! step. They go on at once.

use std::collections::BTreeMap;

use trainer_base::Fault;

use super::{Action, Coordinator, Ending};
use crate::planner::Planner;
use crate::rank_table::{Answer, named};
use crate::trends::Paces;
use crate::{
    CheckpointReason, Command, ControlPlugins, Membership, Notice, Snapshot, StateDigest, StateId,
};

#[derive(Default)]
pub(super) struct Regrouping {
    /// The rank that is copying its state, the copy, and what it must turn out to be.
    copying: Option<(usize, StateId, StateDigest)>,
    /// An all-reduce timed out. The culprit is known once all ranks have said whom they waited for.
    pub dispute: Option<Fault>,
    pub keeps_evidence: bool,
    /// No member's state is to be trusted.
    is_rolled_back: bool,
    /// The members have been asked for their steps, and not for digests.
    is_hurried: bool,
}

impl Regrouping {
    pub fn donor(&self) -> Option<usize> {
        self.copying.map(|(rank, ..)| rank)
    }

    pub fn forget(&mut self, rank: usize) {
        self.copying.take_if(|(donor, ..)| *donor == rank);
    }
}

impl Coordinator {
    /// Ends the generation, unless it has ended already.
    pub(super) fn halt(&mut self) -> &mut Regrouping {
        self.halt_in_a_hurry(false)
    }

    /// Only for the first fault since work was committed. A second may be the work's own doing, and
    /// would then take the state with it.
    pub(super) fn may_hurry(&self) -> bool {
        self.is_state_large && !self.is_recovering
    }

    pub(super) fn halt_in_a_hurry(&mut self, is_hurried: bool) -> &mut Regrouping {
        if self.regrouping.is_none() {
            // A failure that has not been handled will recur.
            self.failed_order = None;
            self.ask_members(!is_hurried);
        }
        self.regrouping.get_or_insert(Regrouping { is_hurried, ..Regrouping::default() })
    }

    fn ask_members(&mut self, digests: bool) {
        self.generation += 1;
        for (rank, process) in self.rank_table.members_mut() {
            process.answer = None;
            let command = Command::Halt { generation: self.generation, digests };
            self.actions.push_back(Action::Send { rank, command });
        }
    }

    /// Admits a process that is ready. Filling it takes a copy of the state. If that is large, the
    /// first work after a fault does not wait for it.
    pub(super) fn enlist(&mut self, rank: usize) {
        if let Some(process) = self.rank_table.get(rank) {
            (process.is_ready, process.is_waiting) = (true, true);
        }
        if !(self.is_state_large && self.is_recovering) {
            self.admit_waiting();
        }
    }

    /// They have no state, so there is nothing to ask them.
    pub(super) fn admit_waiting(&mut self) {
        let waiting = self.rank_table.processes().filter(|(_, it)| it.is_waiting);
        for rank in Vec::from_iter(waiting.map(|(rank, _)| rank)) {
            self.halt();
            if let Some(process) = self.rank_table.get(rank) {
                (process.is_waiting, process.answer) = (false, Some(Answer::default()));
            }
        }
    }

    /// Makes one move toward the next generation or the end, if there is one to make.
    pub(super) fn regroup(&mut self, control_plugins: &mut impl ControlPlugins) -> bool {
        if self.halt().copying.is_some()
            || self.rank_table.members().any(|(_, it)| it.answer.is_none())
        {
            return false;
        }
        self.last_settled_copy = self.last_copy;
        if let Some(fault) = self.halt().dispute.take() {
            self.settle_dispute(fault);
            return true;
        }
        if !self.halt().is_rolled_back && self.salvage(control_plugins) {
            return true;
        }
        if self.can_go_on() {
            self.begin_generation(false);
            return true;
        }
        self.admit_waiting();
        if !self.halt().is_rolled_back && !self.find_state() {
            return true;
        }
        if std::mem::take(&mut self.halt().keeps_evidence) {
            self.save(CheckpointReason::Fault);
        }
        if let Some(ending) = self.ending.clone() {
            self.save(CheckpointReason::Latest);
            if !matches!(ending, Ending::Failed(_)) {
                self.note_recovery();
            }
            self.actions.push_back(Action::End(ending));
            self.has_ended = true;
            return true;
        }
        let is_first = self.backlog.generation == 0;
        let is_empty = self.rank_table.members().next().is_none();
        if self.is_held || is_empty || is_first && self.rank_table.is_gathering() {
            return false;
        }
        self.begin_generation(true);
        true
    }

    /// Commits a step that some member has applied, if all that it takes is known.
    fn salvage(&mut self, control_plugins: &mut impl ControlPlugins) -> bool {
        let is_ahead = self.rank_table.steps().any(|it| it > Some(self.committed_steps()));
        let salvaged = self.backlog.jobs.pop_front_if(|it| is_ahead && it.can_be_salvaged());
        salvaged.map(|pending| self.commit(pending, control_plugins)).is_some()
    }

    /// Whether the members all hold the committed step, and nothing needs a copy of it.
    fn can_go_on(&mut self) -> bool {
        let Regrouping { is_rolled_back, keeps_evidence, is_hurried, .. } = *self.halt();
        let mut steps = self.rank_table.steps().peekable();
        is_hurried
            && !(is_rolled_back || keeps_evidence || self.is_held || self.ending.is_some())
            && steps.peek().is_some()
            && steps.all(|step| step == Some(self.committed_steps()))
    }

    /// Makes one move toward a verified copy of the committed step, or says that there is one.
    fn find_state(&mut self) -> bool {
        let step = self.committed_steps();
        if std::mem::take(&mut self.halt().is_hurried) {
            self.ask_members(true);
            return false;
        }
        let holders: Vec<_> =
            self.rank_table.state_digests().filter(|(_, it)| it.step == step).collect();
        if self.verified.state_digest.step == step {
            let verified = self.verified.state_digest;
            let differing = holders.iter().filter(|(_, it)| *it != verified).map(|&(rank, _)| rank);
            let differing: Vec<_> = differing.collect();
            if !differing.is_empty() {
                self.diverge(&differing, true);
            }
            return differing.is_empty();
        }
        match holders.first() {
            None => self.roll_back(),
            Some(&(rank, state_digest)) if self.all_agree(holders.clone()) => {
                self.last_copy += 1;
                self.halt().copying = Some((rank, self.last_copy, state_digest));
                self.send(rank, Command::HandOver { into: self.last_copy });
            }
            Some(_) => {}
        }
        false
    }

    pub(super) fn take_copy(&mut self, copy: StateId, state_digest: StateDigest) {
        let Some(regrouping) = &mut self.regrouping else { return };
        let Some((rank, _, expected)) = regrouping.copying.take_if(|it| it.1 == copy) else {
            return;
        };
        if state_digest == expected {
            self.accept(copy, state_digest);
        } else {
            self.diverge(&[rank], true);
        }
    }

    /// Makes a copy of the committed step the verified state, if it is finite.
    pub(super) fn accept(&mut self, id: StateId, state_digest: StateDigest) -> bool {
        if !state_digest.finite {
            self.overflow();
            return false;
        }
        if state_digest.step > self.verified.state_digest.step {
            self.divergences = 0;
        }
        self.verified = Snapshot { id, state_digest, train_state: self.planner.committed.clone() };
        // A rollback to here would drop the verification that was to make this checkpoint.
        if self.saving.is_kept(state_digest.step) {
            self.save(CheckpointReason::Latest);
        }
        true
    }

    pub(super) fn roll_back(&mut self) {
        let regrouping = self.halt();
        (regrouping.is_rolled_back, regrouping.keeps_evidence) = (true, false);
        regrouping.copying = None;
        self.backlog.jobs.clear();
        self.planner =
            Planner::new(self.planner.schedule.clone(), self.verified.train_state.clone());
        self.planner_fault = None;
        self.saving.on_rollback(self.now);
        // The last steps have to be taken again.
        self.ending.take_if(|ending| *ending == Ending::Finished);
        self.record(Notice::RolledBack { step: self.verified.state_digest.step });
    }

    /// If it `restores`, members that lack the verified state are given it.
    fn begin_generation(&mut self, restores: bool) {
        let is_rolled_back = self.regrouping.take().is_some_and(|it| it.is_rolled_back);
        let members: Vec<_> = self.rank_table.members().map(|(rank, _)| rank).collect();
        let Snapshot { id, state_digest, .. } = self.verified;
        for (rank, process) in self.rank_table.members_mut() {
            let held = process.answer.take().and_then(|answer| answer.state_digest);
            process.generation = Some(self.generation);
            let command = Command::Join(Membership {
                generation: self.generation,
                members: members.clone(),
                restore: (restores && (is_rolled_back || held != Some(state_digest)))
                    .then_some((id, state_digest)),
                revision: self.planner.cursor.revision.clone(),
            });
            self.actions.push_back(Action::Send { rank, command });
        }
        self.paces = Paces::default();
        self.backlog.begin(self.generation, members);
        (0..self.backlog.jobs.len()).for_each(|at| self.assign(at));
    }

    /// A rank whose gradients reach nobody is awaited by all the others. It awaits some of them
    /// too, so with two ranks both are replaced.
    fn settle_dispute(&mut self, fault: Fault) {
        let mut accusers = BTreeMap::<usize, Vec<usize>>::new();
        for (rank, process) in self.rank_table.members() {
            for &awaited in process.answer.iter().flat_map(|answer| &answer.awaited) {
                accusers.entry(awaited).or_default().push(rank);
            }
        }
        let Some(most) = accusers.values().map(Vec::len).max() else {
            return self.try_again(fault);
        };
        for (&rank, by) in accusers.iter().filter(|(_, by)| by.len() == most) {
            // The process that they waited for may have been replaced since.
            if self.rank_table.get(rank).is_some_and(|process| process.generation.is_some()) {
                let message =
                    format!("its gradients did not reach {}: {}", named(by), fault.message);
                self.lose(rank, Fault::new(fault.kind, message));
            }
        }
    }
}
