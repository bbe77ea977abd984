//! This machine's ranks, and the memory that they share with their supervisor.

mod processes;

use std::collections::hash_map::{Entry, HashMap};
use std::io;
use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use trainer_base::SharedFile;
use trainer_base::thread_status::StatusTable;
use trainer_collective::{ShmAllReduce, Topology};
use trainer_control::{Command, Report, StateId, TRAINING_SET};
use trainer_executor::DATA_KEYS;
use trainer_executor::state;
use trainer_graph::StoredTypes;
use trainer_net::Secret;
use trainer_rank::protocol::{Envelope, Input, Message, Setup};
use trainer_setup::preflight::Run;

pub use self::processes::Delivery;
use self::processes::RankProcesses;
use crate::args::TrainArgs;

/// The machines of a generation, in the order of their group ranks.
#[derive(Clone, Serialize, Deserialize)]
pub struct Placement {
    /// As in `Topology`.
    pub rank_offsets: Vec<usize>,
    /// With no address, it is on the coordinator's machine, which each agent reaches in its own way.
    pub ports: Vec<(Option<IpAddr>, u16)>,
}

pub struct LocalRanks<'a> {
    run: &'a Run,
    args: &'a TrainArgs,
    pub ranks: RankProcesses,
    pub copies: HashMap<StateId, Arc<SharedFile>>,
    /// The frozen tensors, and their types.
    pub frozen: Arc<SharedFile>,
    pub stored_types: StoredTypes,
    /// The latest generation, and the memory that it all-reduces through.
    shm: Option<(u64, SharedFile)>,
    /// The digests that each rank is to start with.
    handed: HashMap<usize, SharedFile>,
    first_rank: usize,
    peer_listener: Option<(IpAddr, Secret)>,
}

impl<'a> LocalRanks<'a> {
    pub fn new(run: &'a Run, args: &'a TrainArgs, frozen: Arc<SharedFile>) -> Self {
        let stored_types = run.run_spec.network.layout.stored.clone();
        let (ranks, (copies, handed)) = (RankProcesses::new(), Default::default());
        Self {
            run,
            args,
            ranks,
            copies,
            frozen,
            stored_types,
            handed,
            shm: None,
            first_rank: 0,
            peer_listener: None,
        }
    }

    /// Makes it one of several machines. Its ranks listen there, for those that have the secret.
    pub fn join_job(&mut self, first_rank: usize, peer_listener: (IpAddr, Secret)) {
        (self.first_rank, self.peer_listener) = (first_rank, Some(peer_listener));
    }

    pub fn has(&self, rank: usize) -> bool {
        (self.first_rank..self.first_rank + self.args.compute.ranks).contains(&rank)
    }

    /// Gives the process's id, and its threads' status table.
    pub fn start(&mut self, rank: usize) -> io::Result<(Option<u32>, Arc<StatusTable>)> {
        let Self { run, args, .. } = self;
        let statuses = StatusTable::allocate(1 + run.run_spec.loader_threads)?;
        let digests = SharedFile::new("digests")?;
        digests.file().write_all(&postcard::to_stdvec(&*run.digests).map_err(io::Error::other)?)?;
        let mut run_spec = run.run_spec.clone();
        run_spec.network.layout.stored.clone_from(&self.stored_types);
        let setup = Setup {
            rank,
            local_rank: args.compute.tasks.sharing_gpus().1 * args.compute.ranks + rank
                - self.first_rank,
            threads: args.compute.threads(),
            is_profiled: args.profile,
            peer_listener: self.peer_listener.clone(),
            run_spec,
            frozen: self.frozen.handle(),
            status_table: statuses.handle(),
            digests: digests.handle(),
        };
        self.handed.insert(rank, digests);
        let (status_table, pid) = (StatusTable::open(statuses)?, self.ranks.start(rank)?);
        self.ranks.send(rank, &setup).map(|()| (pid, status_table))
    }

    /// The next message from a rank. Nothing is lost if the wait is cancelled.
    pub async fn receive(&mut self) -> Option<(usize, Delivery)> {
        let (rank, delivery) = self.ranks.receive().await?;
        match &delivery {
            Delivery::Message(Message::Report(Report::Ready(_))) => _ = self.handed.remove(&rank),
            Delivery::Message(Message::Read { files, .. }) => {
                // A conflict is for the coordinator to find.
                let merge = |seen: &_| self.run.digests.merge(Clone::clone(seen)).ok()?;
                let news: Vec<_> = files.iter().filter_map(merge).collect();
                if !news.is_empty() {
                    self.tell_all(&Input::Digests(news), Some(rank));
                }
            }
            _ => {}
        }
        Some((rank, delivery))
    }

    pub fn note_rescan(&self) {
        self.run.digests.forget(DATA_KEYS[TRAINING_SET]);
        self.tell_all(&Input::Rescanned, None);
    }

    fn tell_all(&self, input: &Input, but: Option<usize>) {
        let ranks = self.first_rank..self.first_rank + self.args.compute.ranks;
        ranks.filter(|&rank| Some(rank) != but).for_each(|rank| _ = self.ranks.send(rank, input));
    }

    /// A copy of the state, which is empty until it is written.
    pub fn copy(&mut self, id: StateId) -> io::Result<Arc<SharedFile>> {
        Ok(match self.copies.entry(id) {
            Entry::Occupied(copy) => copy.get().clone(),
            Entry::Vacant(place) => {
                let copy = state::new_copy(self.run.state_layout.bytes, &self.run.run_spec.limits)?;
                place.insert(copy.into()).clone()
            }
        })
    }

    /// Sends a command with the memory that it refers to. A placement comes with the address of the
    /// coordinator's machine.
    pub fn send(
        &mut self,
        rank: usize,
        command: Command,
        placement: Option<(Placement, IpAddr)>,
    ) -> io::Result<()> {
        let state = command.state().map(|id| self.copy(id)).transpose()?.map(|it| it.handle());
        let (mut shm, mut topology) = (None, None);
        if let Command::Join(membership) = &command {
            let (generation, members) = (membership.generation, &membership.members);
            topology = placement.map(|(Placement { rank_offsets, ports }, coordinator)| {
                let group_rank =
                    members.iter().position(|&member| member == rank).unwrap_or_default();
                let address =
                    |&(ip, port): &(Option<_>, _)| SocketAddr::new(ip.unwrap_or(coordinator), port);
                let (addresses, machine) = (
                    ports.iter().map(address).collect(),
                    rank_offsets.partition_point(|&first| first <= group_rank) - 1,
                );
                Topology { generation, rank_offsets, addresses, machine }
            });
            if self.shm.as_ref().is_none_or(|(latest, _)| *latest != generation) {
                let here = members.iter().filter(|&&member| self.has(member)).count();
                let Run { layout, run_spec, .. } = self.run;
                self.shm = Some((generation, run_spec.shm_layout(layout, here).allocate()?));
            }
            shm = self.shm.as_ref().map(|(_, memory)| memory.handle());
        }
        self.ranks.send(rank, &Input::Command(Envelope { command, state, shm, topology }.into()))
    }

    /// Tells the ranks that wait here that one elsewhere is making progress.
    pub fn relay_pulse(&self) -> io::Result<()> {
        self.shm.as_ref().map_or(Ok(()), |(_, memory)| ShmAllReduce::relay_pulse(memory))
    }
}

pub fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
