//! From one generation to the next: every member halts and says which state it holds; the most
//! advanced one copies it; the rest restore it from that copy. Failing that, all roll back to the
//! last verified state. Any rank may be lost at any point of this.
//!
//! A large state is neither digested nor copied for a lost rank, if its peers are all at the committed
//! step. They go on at once. A new rank then joins them with no state, and is filled beside their next
//! step.
//!
//! In a sharded run every member copies its shard, so the loss of any one means a rollback.

use std::collections::BTreeMap;

use trainer_base::Fault;

use super::{Action, Coordinator, Ending};
use crate::planner::Planner;
use crate::rank_table::{Answer, named};
use crate::trends::Paces;
use crate::{
    CheckpointReason, Command, ControlPlugins, Membership, Notice, Order, Snapshot, StateDigest,
    StateId, Task, Work,
};

/// A copy of the committed step that is being made.
struct Copying {
    id: StateId,
    /// The ranks that have yet to write their parts, and what each part must turn out to be.
    donors: BTreeMap<usize, StateDigest>,
    /// Of the whole. `None` once it is of no use, but its donors must still be waited for.
    state_digest: Option<StateDigest>,
}

#[derive(Default)]
pub(super) struct Regrouping {
    copying: Option<Copying>,
    /// An all-reduce timed out. The culprit is known once all ranks have said whom they waited for.
    pub stall: Option<Fault>,
    pub saves_failed_state: bool,
    /// No member's state is to be trusted.
    is_rolled_back: bool,
    /// The members have been asked for their steps, and not for digests.
    skips_digests: bool,
}

impl Regrouping {
    pub fn awaits_copy_from(&self, rank: usize) -> bool {
        self.copying.as_ref().is_some_and(|it| it.donors.contains_key(&rank))
    }

    pub fn forget(&mut self, rank: usize) {
        if let Some(copying) = &mut self.copying
            && copying.donors.remove(&rank).is_some()
        {
            copying.state_digest = None;
        }
    }

    fn is_copying(&self) -> bool {
        self.copying.as_ref().is_some_and(|it| !it.donors.is_empty())
    }
}

impl Coordinator {
    /// Ends the generation, unless it has ended already.
    pub(super) fn halt(&mut self) -> &mut Regrouping {
        self.halt_with(false)
    }

    /// Only for the first fault since work was committed. A second may be the work's own doing, and
    /// would then take the state with it. Digests of the shards that are left would serve nothing.
    pub(super) fn may_skip_digests(&self) -> bool {
        self.is_state_large && !self.is_recovering || self.backlog.is_sharded
    }

    pub(super) fn halt_with(&mut self, skips_digests: bool) -> &mut Regrouping {
        if self.regrouping.is_none() {
            // A failure that has not been handled will recur.
            self.failed_order = None;
            self.ask_members(!skips_digests);
        }
        self.regrouping.get_or_insert(Regrouping { skips_digests, ..Regrouping::default() })
    }

    fn ask_members(&mut self, digests: bool) {
        self.generation += 1;
        for (rank, process) in self.rank_table.members_mut() {
            (process.answer, process.withheld) = (None, None);
            let command = Command::Halt { generation: self.generation, digests };
            self.actions.push_back(Action::Send { rank, command });
        }
    }

    /// Admits a process that is ready. Filling it takes a copy of the state. If that is large, the
    /// work in hand is committed first.
    pub(super) fn enlist(&mut self, rank: usize) {
        if let Some(process) = self.rank_table.get(rank) {
            (process.is_ready, process.is_waiting) = (true, true);
        }
        if !(self.is_state_large && (self.is_recovering || self.regrouping.is_none())) {
            self.admit_waiting();
        }
    }

    /// They have no state, so there is nothing to ask them.
    pub(super) fn admit_waiting(&mut self) {
        let waiting = self.rank_table.processes().filter(|(_, it)| it.is_waiting);
        for rank in Vec::from_iter(waiting.map(|(rank, _)| rank)) {
            self.halt_with(self.is_state_large && !self.backlog.is_sharded);
            if let Some(process) = self.rank_table.get(rank) {
                (process.is_waiting, process.answer) = (false, Some(Answer::default()));
            }
        }
    }

    /// Makes one move toward the next generation or the end, if there is one to make.
    pub(super) fn regroup(&mut self, control_plugins: &mut impl ControlPlugins) -> bool {
        if self.halt().is_copying() || self.rank_table.members().any(|(_, it)| it.answer.is_none())
        {
            return false;
        }
        self.last_settled_copy = self.last_copy;
        if let Some(fault) = self.halt().stall.take() {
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
        if std::mem::take(&mut self.halt().saves_failed_state) {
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
        // Fewer ranks may have no room for a sharded state.
        let wants_all = self.backlog.generation == 0 || self.backlog.is_sharded;
        let is_empty = self.rank_table.members().next().is_none();
        if self.is_held || is_empty || wants_all && self.rank_table.is_gathering() {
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
        let Regrouping { is_rolled_back, saves_failed_state, skips_digests, .. } = *self.halt();
        let mut steps = self.rank_table.steps().peekable();
        skips_digests
            && !self.backlog.is_sharded
            && !(is_rolled_back || saves_failed_state || self.is_held || self.ending.is_some())
            && steps.peek().is_some()
            && steps.all(|step| step == Some(self.committed_steps()))
    }

    /// Each rank's digest, as it would be if the rank held all the shards that these do.
    pub(super) fn of_whole_state(
        &self,
        mut digests: Vec<(usize, StateDigest)>,
    ) -> Vec<(usize, StateDigest)> {
        if self.backlog.is_sharded {
            let sum = digests.iter().fold(0, |sum, (_, it)| it.optimizer.wrapping_add(sum));
            digests.iter_mut().for_each(|(_, it)| it.optimizer = sum);
        }
        digests
    }

    /// The members that say that they hold the committed step. Shards count only if none is missing.
    fn holders(&self) -> Vec<(usize, StateDigest)> {
        let holders =
            self.rank_table.state_digests().filter(|(_, it)| it.step == self.committed_steps());
        let holders = Vec::from_iter(holders);
        let is_complete = holders.iter().map(|(rank, _)| rank).eq(&self.backlog.members);
        if self.backlog.is_sharded && !is_complete { Vec::new() } else { holders }
    }

    /// Makes one move toward a verified copy of the committed step, or says that there is one.
    fn find_state(&mut self) -> bool {
        let step = self.committed_steps();
        if std::mem::take(&mut self.halt().skips_digests) && !self.backlog.is_sharded {
            self.ask_members(true);
            return false;
        }
        let holders = self.of_whole_state(self.holders());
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
            Some(&(_, state_digest)) if self.all_agree(holders.clone()) => {
                let count = if self.backlog.is_sharded { holders.len() } else { 1 };
                let donors = BTreeMap::from_iter(self.holders().into_iter().take(count));
                self.last_copy += 1;
                let id = self.last_copy;
                donors.keys().for_each(|&rank| self.send(rank, Command::HandOver { into: id }));
                self.halt().copying =
                    Some(Copying { id, donors, state_digest: Some(state_digest) });
            }
            Some(_) => {}
        }
        false
    }

    pub(super) fn take_copy(&mut self, rank: usize, id: StateId, part: StateDigest) {
        let copying = self.regrouping.as_mut().and_then(|it| it.copying.as_mut());
        let Some(copying) = copying.filter(|it| it.id == id) else { return };
        match (copying.donors.remove(&rank), copying.state_digest) {
            (Some(expected), Some(_)) if part != expected => self.diverge(&[rank], true),
            (Some(_), Some(whole)) if copying.donors.is_empty() => _ = self.accept(id, whole),
            _ => {}
        }
    }

    /// Once there is a verified copy of the step at which they joined.
    pub(super) fn fill_newcomers(&mut self) {
        let Snapshot { id: from, state_digest, .. } = self.verified;
        let (generation, task) = (self.generation, Task::Restore { from, state_digest });
        for (rank, process) in self.rank_table.members_mut() {
            let Some(withheld) = process.withheld.take() else { continue };
            let first = Order { generation, number: 0, task: task.clone(), work: Work::default() };
            let commands = [first].into_iter().chain(withheld).map(Command::Order);
            self.actions.extend(commands.map(|command| Action::Send { rank, command }));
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
        (regrouping.is_rolled_back, regrouping.saves_failed_state) = (true, false);
        regrouping.copying.iter_mut().for_each(|it| it.state_digest = None);
        self.backlog.jobs.clear();
        self.planner =
            Planner::new(self.planner.schedule.clone(), self.verified.train_state.clone());
        self.planner_fault = None;
        self.saving.on_rollback(self.now);
        // The last steps have to be taken again.
        self.ending.take_if(|ending| *ending == Ending::Finished);
        self.record(Notice::RolledBack { step: self.verified.state_digest.step });
    }

    /// If it `restores`, members that lack the verified state are given it. If not, those that have never
    /// joined are filled beside the first step.
    fn begin_generation(&mut self, restores: bool) {
        let is_rolled_back = self.regrouping.take().is_some_and(|it| it.is_rolled_back);
        let members: Vec<_> = self.rank_table.members().map(|(rank, _)| rank).collect();
        let Snapshot { id, state_digest, .. } = self.verified;
        let is_stale = is_rolled_back || self.backlog.is_sharded && members != self.backlog.members;
        let held = BTreeMap::from_iter(self.of_whole_state(self.holders()));
        let mut newcomers = Vec::new();
        for (place, (rank, process)) in self.rank_table.members_mut().enumerate() {
            if !restores && process.generation.is_none() {
                process.withheld = Some(Vec::new());
                newcomers.push(place);
            }
            process.answer = None;
            process.generation = Some(self.generation);
            let command = Command::Join(Membership {
                generation: self.generation,
                members: members.clone(),
                restore: (restores && (is_stale || held.get(&rank) != Some(&state_digest)))
                    .then_some((id, state_digest)),
                revision: self.planner.cursor.revision.clone(),
            });
            self.actions.push_back(Action::Send { rank, command });
        }
        self.paces = Paces::default();
        if !newcomers.is_empty() {
            self.backlog.push_front(self.planner.verification());
        }
        self.backlog.begin(self.generation, members, newcomers);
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
