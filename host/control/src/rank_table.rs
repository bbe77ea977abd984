//! The ranks, and the current process of each.

use std::time::Duration;

use crate::health::Health;
use crate::trends::Growth;
use crate::{Order, StateDigest, failure_counts};

pub(crate) struct Process {
    pub health: Health,
    pub growth: Growth,
    pub is_ready: bool,
    /// It is ready, and stays out until the others have committed some work.
    pub is_waiting: bool,
    /// It has taken the state and all-reduced with its peers, so its start has succeeded.
    pub has_joined: bool,
    /// The generation that it was last told to join.
    pub generation: Option<u64>,
    /// Its answer to the latest halt.
    pub answer: Option<Answer>,
    /// It has joined with no state. These orders wait until there is a copy for it.
    pub withheld: Option<Vec<Order>>,
}

impl Process {
    pub fn is_member(&self) -> bool {
        self.is_ready && !self.is_waiting
    }
}

#[derive(Clone, Default)]
pub(crate) struct Answer {
    pub step: Option<u64>,
    pub state_digest: Option<StateDigest>,
    pub awaited: Vec<usize>,
}

#[derive(Default)]
struct Place {
    /// `None` once the rank is given up.
    process: Option<Process>,
    failed_starts: usize,
    /// The work at which it was last lost, and how many times.
    losses: (failure_counts::Place, usize),
}

pub(crate) struct RankTable(Vec<Place>);

impl RankTable {
    pub fn new(ranks: usize) -> Self {
        Self((0..ranks).map(|_| Place::default()).collect())
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn start(&mut self, rank: usize, now: Duration) {
        self.0.resize_with(self.0.len().max(rank + 1), Place::default);
        self.0[rank].process = Some(Process {
            health: Health::new(now),
            growth: Growth::default(),
            is_ready: false,
            is_waiting: false,
            has_joined: false,
            generation: None,
            answer: None,
            withheld: None,
        });
    }

    pub fn get(&mut self, rank: usize) -> Option<&mut Process> {
        self.0.get_mut(rank)?.process.as_mut()
    }

    /// Also returns how many of the rank's processes in a row have gone before they were proven.
    pub fn remove(&mut self, rank: usize) -> Option<(Process, usize)> {
        let place = &mut self.0[rank];
        let process = place.process.take()?;
        place.failed_starts = if process.has_joined { 0 } else { place.failed_starts + 1 };
        Some((process, place.failed_starts))
    }

    /// Notes the loss of a process that was at work, and gives the rank's count for that work.
    pub fn count_loss(&mut self, rank: usize, work: failure_counts::Place) -> usize {
        let losses = &mut self.0[rank].losses;
        *losses = (work, if losses.0 == work { losses.1 + 1 } else { 1 });
        losses.1
    }

    /// As [`remove`](Self::remove), for a rank whose machine has gone: its counts are reset.
    pub fn vacate(&mut self, rank: usize) -> Option<Process> {
        std::mem::take(self.0.get_mut(rank)?).process
    }

    pub fn processes(&self) -> impl Iterator<Item = (usize, &Process)> {
        self.0.iter().enumerate().filter_map(|(rank, place)| Some((rank, place.process.as_ref()?)))
    }

    pub fn members(&self) -> impl Iterator<Item = (usize, &Process)> {
        self.processes().filter(|(_, process)| process.is_member())
    }

    pub fn members_mut(&mut self) -> impl Iterator<Item = (usize, &mut Process)> {
        let places = self.0.iter_mut().enumerate();
        places.filter_map(|(rank, place)| {
            Some((rank, place.process.as_mut().filter(|p| p.is_member())?))
        })
    }

    /// By its answer to the latest halt, that of each member but those that have never joined.
    pub fn steps(&self) -> impl Iterator<Item = Option<u64>> {
        let joined = self.members().filter(|(_, process)| process.generation.is_some());
        joined.map(|(_, process)| process.answer.as_ref()?.step)
    }

    /// Each member that has said which state it holds.
    pub fn state_digests(&self) -> impl Iterator<Item = (usize, StateDigest)> {
        self.members()
            .filter_map(|(rank, process)| Some((rank, process.answer.as_ref()?.state_digest?)))
    }

    /// Whether some rank is still on its first attempt to start.
    pub fn is_gathering(&self) -> bool {
        let is_starting = |place: &Place| place.process.as_ref().is_some_and(|it| !it.is_ready);
        self.0.iter().any(|place| place.failed_starts == 0 && is_starting(place))
    }

    /// Who has arrived, and who has not.
    pub fn readiness(&self) -> String {
        let list = |ready: bool| {
            let ranks = self.processes().filter(|(_, process)| process.is_ready == ready);
            named(&ranks.map(|(rank, _)| rank).collect::<Vec<_>>())
        };
        format!("Ready: {}. Still starting: {}.", list(true), list(false))
    }
}

/// "rank 1", "ranks 0, 2" or "none".
pub(crate) fn named(ranks: &[usize]) -> String {
    let numbers: Vec<_> = ranks.iter().map(usize::to_string).collect();
    match &numbers[..] {
        [] => "none".into(),
        [one] => format!("rank {one}"),
        many => format!("ranks {}", many.join(", ")),
    }
}
