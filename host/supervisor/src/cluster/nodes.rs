//! The coordinator's side: which machines are there, and the ranks on each.

mod acceptor;

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use trainer_base::limits::RANKS;
use trainer_base::text::printable;
use trainer_base::thread_status::ThreadSnapshot;
use trainer_base::{ConfigError, Fault, FaultKind, Limits, SharedFile};
use trainer_control::{Command, StateId};
use trainer_graph::StoredTypes;
use trainer_telemetry::status::host_name;

use self::acceptor::{Acceptor, Event};
use super::link::{FROZEN, Frame, Link};
use super::messages::{ExitReason, Hello, ProcessId, ToAgent, ToCoordinator};
use super::piece::Piece;
use super::{Fingerprint, Launch};
use crate::local_ranks::{Delivery, Placement};

/// How long a run that is finished already waits to tell its machines so.
const LAST_CALL: Duration = Duration::from_secs(20);

/// What the driver must handle.
pub enum NodeEvent {
    Joined {
        node: usize,
        host: String,
        ranks: Range<usize>,
    },
    /// With no ranks, it was refused.
    Lost {
        ranks: Range<usize>,
        fault: Fault,
    },
    Started {
        node: usize,
        rank: usize,
        pid: Option<u32>,
    },
    Said {
        rank: usize,
        delivery: Delivery,
    },
    ThreadStatuses {
        rank: usize,
        thread_snapshots: Vec<ThreadSnapshot>,
    },
    /// A copy of the state is on its way to or from these ranks. A piece that has come is to be kept.
    Copying {
        ranks: Range<usize>,
        piece: Option<Piece>,
    },
}

struct Node {
    number: usize,
    host: String,
    from: SocketAddr,
    ranks: Range<usize>,
    link: Link,
    /// The copies that it holds or is making, and whether it has all of each.
    copies: BTreeMap<StateId, bool>,
    last_heard: Duration,
}

impl Node {
    fn title(&self) -> String {
        title(self.number, &self.host, self.from)
    }
}

fn title(node: usize, host: &str, from: SocketAddr) -> String {
    format!("machine {node} ({host}, {})", from.ip())
}

pub struct Cluster {
    pub launch: Launch,
    pub session: String,
    pub fingerprint: Fingerprint,
    /// The size of a copy of the state. Like the fingerprint, it is set once the run is checked.
    pub state_bytes: usize,
    limits: Limits,
    acceptor: Acceptor,
    /// Connections that have yet to say hello, and the machines that have joined, by connection.
    callers: HashMap<u64, (Link, SocketAddr)>,
    nodes: BTreeMap<u64, Node>,
    /// The ranks of each machine that has ever come, so that one which returns has the same.
    blocks: BTreeMap<usize, Range<usize>>,
    /// Why each machine that is missing was last refused or lost.
    reasons: BTreeMap<usize, String>,
    /// The connection and serial of each rank that is on another machine.
    lives: HashMap<usize, (u64, u64)>,
    started: u64,
    /// The port of every rank's peer listener.
    pub ports: HashMap<usize, u16>,
    waiting_news: Vec<NodeEvent>,
}

impl Cluster {
    /// Opens the port. Machines that connect wait there until [`on_delivery`](Self::on_delivery)
    /// admits them.
    pub fn open(launch: Launch, own_ranks: usize, limits: Limits) -> Result<Self, ConfigError> {
        let acceptor = Acceptor::open(&launch, limits.silence).map_err(|error| {
            ConfigError::new(format_args!("cannot listen on port {}", launch.port), error)
                .with_lines([
                    "Choose another with --coordinator HOST:PORT, or TRAINER_COORDINATOR.".into(),
                ])
        })?;
        Ok(Self {
            launch,
            session: format!("{:?} {}", SystemTime::now(), std::process::id()),
            fingerprint: Fingerprint::default(),
            state_bytes: 0,
            limits,
            acceptor,
            callers: HashMap::new(),
            nodes: BTreeMap::new(),
            blocks: [(0, 0..own_ranks)].into(),
            reasons: BTreeMap::new(),
            lives: HashMap::new(),
            started: 0,
            ports: HashMap::new(),
            waiting_news: Vec::new(),
        })
    }

    /// The next thing to happen. Nothing is lost if the wait is cancelled.
    pub async fn next(&mut self) -> Incoming {
        Incoming(self.acceptor.next().await)
    }

    pub fn on_delivery(
        &mut self,
        now: Duration,
        Incoming((line, event)): Incoming,
    ) -> Vec<NodeEvent> {
        match event {
            Event::Called(link, from) => _ = self.callers.insert(line, (link, from)),
            Event::Incoming(frame) if self.nodes.contains_key(&line) => {
                self.hear_node(now, line, frame)
            }
            Event::Incoming(Frame::Message(ToCoordinator::Hello(hello))) => {
                self.admit(now, line, hello)
            }
            Event::Incoming(_) => {}
            Event::Ended(why) => {
                self.callers.remove(&line);
                self.lose(line, &why);
            }
        }
        std::mem::take(&mut self.waiting_news)
    }

    fn hear_node(&mut self, now: Duration, line: u64, frame: Frame<ToCoordinator>) {
        let Some(node) = self.nodes.get_mut(&line) else { return };
        node.last_heard = now;
        let (number, ranks) = (node.number, node.ranks.clone());
        let living = |ProcessId { rank, serial }| {
            (self.lives.get(&rank) == Some(&(line, serial))).then_some(rank)
        };
        let news = match frame {
            Frame::Beat | Frame::Message(ToCoordinator::Hello(_)) => None,
            Frame::Piece(piece) => match piece.check(self.state_bytes) {
                Ok(()) => Some(NodeEvent::Copying { ranks, piece: Some(piece) }),
                Err(what) => return self.lose(line, &format!("it sent {what}")),
            },
            Frame::Message(ToCoordinator::Receiving) => {
                Some(NodeEvent::Copying { ranks, piece: None })
            }
            Frame::Message(ToCoordinator::Started { process_id, pid }) => {
                living(process_id).map(|rank| NodeEvent::Started { node: number, rank, pid })
            }
            Frame::Message(ToCoordinator::Said { process_id, delivery }) => {
                living(process_id).map(|rank| NodeEvent::Said { rank, delivery })
            }
            Frame::Message(ToCoordinator::ThreadStatuses { process_id, thread_snapshots }) => {
                living(process_id).map(|rank| NodeEvent::ThreadStatuses { rank, thread_snapshots })
            }
            Frame::Message(ToCoordinator::Leaving) => {
                return self.lose(line, "it was told to stop");
            }
        };
        self.waiting_news.extend(news);
    }

    fn admit(&mut self, now: Duration, line: u64, Hello { node, ranks, host, fingerprint }: Hello) {
        let Some((link, from)) = self.callers.remove(&line) else { return };
        let ranks = match self
            .fingerprint
            .difference(&fingerprint)
            .map_or_else(|| self.block(node, ranks), Err)
        {
            Ok(ranks) => ranks,
            Err(why) => {
                _ = link.send(&ToAgent::ExitReason(ExitReason::Refused(format!(
                    "this machine is refused: {}",
                    printable(&why)
                ))));
                let message = format!("{} is refused: {why}", title(node, &host, from));
                self.reasons.insert(node, format!("it was refused, as {why}"));
                let fault = Fault::new(FaultKind::Mismatch, message);
                return self.waiting_news.push(NodeEvent::Lost { ranks: 0..0, fault });
            }
        };
        // Most likely it is the same machine, back before its old connection has timed out.
        if let Some((&old, earlier)) = self.nodes.iter().find(|(_, it)| it.number == node) {
            let why = format!("{host} has joined as machine {node}");
            _ = earlier.link.send(&ToAgent::ExitReason(ExitReason::Failed(printable(&why))));
            self.lose(old, &why);
        }
        _ = link.send(&ToAgent::Welcome { first_rank: ranks.start, session: self.session.clone() });
        self.waiting_news.push(NodeEvent::Joined {
            node,
            host: host.clone(),
            ranks: ranks.clone(),
        });
        let copies = BTreeMap::new();
        self.nodes
            .insert(line, Node { number: node, host, from, ranks, link, copies, last_heard: now });
    }

    /// Ranks are numbered in the order in which their machines first arrive.
    fn block(&mut self, node: usize, count: usize) -> Result<Range<usize>, String> {
        if node == 0 || node >= RANKS {
            return Err(format!("an agent cannot be machine {node}"));
        }
        let first = match self.blocks.get(&node) {
            Some(block) if block.len() == count => block.start,
            _ => self.blocks.values().map(|block| block.end).max().unwrap_or_default(),
        };
        let block = first..first.saturating_add(count);
        if block.end > RANKS {
            return Err(format!("a job has at most {RANKS} ranks"));
        }
        self.blocks.insert(node, block.clone());
        Ok(block)
    }

    fn lose(&mut self, line: u64, why: &str) {
        let Some(node) = self.nodes.remove(&line) else { return };
        self.lives.retain(|_, (other, _)| *other != line);
        self.reasons.insert(node.number, why.into());
        let fault =
            Fault::new(FaultKind::NodeLost, format_args!("{} is lost: {why}", node.title()));
        self.waiting_news.push(NodeEvent::Lost { ranks: node.ranks, fault });
    }

    /// The machines that are there, the coordinator's too.
    pub fn present(&self) -> usize {
        1 + self.nodes.len()
    }

    /// Who has arrived, who is missing, and where they were expected.
    pub fn node_states(&self) -> Vec<String> {
        let mut arrived: Vec<_> = self.nodes.values().collect();
        arrived.sort_by_key(|node| node.number);
        let is_missing = |number: &usize| arrived.iter().all(|node| node.number != *number);
        let numbers: BTreeSet<_> =
            (1..self.launch.nodes).chain(self.reasons.keys().copied()).collect();
        let missing =
            numbers.into_iter().filter(is_missing).map(|number| match self.reasons.get(&number) {
                Some(why) => format!("machine {number} ({why})"),
                None => format!("machine {number}"),
            });
        let own = format!("machine 0 ({})", host_name());
        let arrived = [own].into_iter().chain(arrived.iter().map(|node| node.title()));
        let (arrived, missing) =
            (Vec::from_iter(arrived).join(", "), Vec::from_iter(missing).join(", "));
        let address = self.launch.address();
        let lines = [format!("Arrived: {arrived}."), format!("Missing: {missing}.")];
        let place = format!("They should connect to {address}, which is listening.");
        lines.into_iter().chain([place]).chain(self.acceptor.last_stranger()).collect()
    }

    /// The ranks of machines that have been quiet for long enough to be in doubt.
    pub fn quiet_ranks(&self, now: Duration) -> impl Iterator<Item = Range<usize>> {
        let quiet =
            self.nodes.values().filter(move |it| now - it.last_heard > self.limits.silence.0 / 2);
        quiet.map(|node| node.ranks.clone())
    }

    fn node_of(&mut self, rank: usize) -> Option<(u64, &mut Node)> {
        let mut nodes = self.nodes.iter_mut();
        nodes.find(|(_, node)| node.ranks.contains(&rank)).map(|(&line, node)| (line, node))
    }

    /// Before any of the machine's ranks is started.
    pub fn send_frozen(
        &self,
        node: usize,
        frozen: &Arc<SharedFile>,
        types: &StoredTypes,
    ) -> io::Result<()> {
        self.nodes.values().filter(|it| it.number == node).try_for_each(|node| {
            node.link.send_copy(FROZEN, frozen.clone())?;
            node.link.send(&ToAgent::StoredTypes(types.clone()))
        })
    }

    pub fn start(&mut self, rank: usize) -> io::Result<()> {
        self.started += 1;
        let serial = self.started;
        let Some((line, node)) = self.node_of(rank) else { return Ok(()) };
        node.link.send(&ToAgent::Start(ProcessId { rank, serial }))?;
        self.lives.insert(rank, (line, serial));
        Ok(())
    }

    pub fn kill(&mut self, rank: usize) -> io::Result<()> {
        let node = self.lives.remove(&rank).and_then(|(line, _)| self.nodes.get(&line));
        node.map_or(Ok(()), |node| node.link.send(&ToAgent::Kill { rank }))
    }

    /// The agents stay until the last checkpoint is written, and [`close`](Self::close).
    pub fn kill_all(&mut self) {
        self.announce_stop();
        Vec::from_iter(self.lives.keys().copied()).into_iter().for_each(|rank| _ = self.kill(rank));
    }

    /// `copy` is the one that the command names. It goes first, if the rank is to read it.
    pub fn send(
        &mut self,
        rank: usize,
        command: Command,
        copy: Option<Arc<SharedFile>>,
        is_sharded: bool,
    ) -> io::Result<()> {
        let placement = self.placement(&command);
        let node = self.lives.get(&rank).and_then(|(line, _)| self.nodes.get_mut(line));
        let Some(node) = node else { return Ok(()) };
        if let Some((id, copy)) = command.state().zip(copy) {
            let is_whole = node.copies.entry(id).or_insert(command.hands_over() && !is_sharded);
            if !command.hands_over() && !std::mem::replace(is_whole, true) {
                node.link.send_copy(id, copy)?;
            }
        }
        node.link.send(&ToAgent::Send { rank, command, placement })
    }

    /// For a command to join a generation.
    pub fn placement(&self, command: &Command) -> Option<Placement> {
        let Command::Join(membership) = command else { return None };
        let line = |rank: &usize| self.lives.get(rank).map(|(line, _)| line);
        let mut placement = Placement { rank_offsets: vec![0], ports: Vec::new() };
        for ranks in membership.members.chunk_by(|one, next| line(one) == line(next)) {
            let ip =
                line(&ranks[0]).and_then(|line| self.nodes.get(line)).map(|node| node.from.ip());
            let port = self.ports.get(&ranks[0]).copied().unwrap_or_default();
            placement
                .rank_offsets
                .push(placement.rank_offsets[placement.ports.len()] + ranks.len());
            placement.ports.push((ip.filter(|ip| !ip.is_loopback()), port));
        }
        Some(placement)
    }

    /// Makes each machine free the copies that are not needed.
    pub fn retain_copies(&mut self, needs: impl Fn(StateId) -> bool) {
        for node in self.nodes.values_mut().filter(|node| !node.copies.keys().all(|&id| needs(id)))
        {
            node.copies.retain(|&id, _| needs(id));
            _ = node.link.send(&ToAgent::Keep(node.copies.keys().copied().collect()));
        }
    }

    pub fn relay_pulse(&self) {
        self.nodes.values().for_each(|node| _ = node.link.send(&ToAgent::Pulse));
    }

    pub fn announce_stop(&self) {
        self.nodes.values().for_each(|node| _ = node.link.send(&ToAgent::Stopping));
    }

    /// Tells every machine that has connected how the run ended.
    pub fn close(self, exit_reason: &ExitReason) {
        self.dismiss(exit_reason, 0);
    }

    /// As [`close`](Self::close), for a run that never began: its machines are still on their way.
    pub fn turn_away(self, exit_reason: &ExitReason) {
        let expected = self.launch.nodes - 1;
        self.dismiss(exit_reason, expected);
    }

    fn dismiss(self, exit_reason: &ExitReason, expected: usize) {
        let known = self.nodes.into_values().map(|node| node.link);
        let known = known.chain(self.callers.into_values().map(|(link, _)| link));
        let late = self.acceptor.close(expected, LAST_CALL.min(self.limits.startup.0));
        let links = known.chain(late);
        Link::close_all(
            links.inspect(|link| _ = link.send(&ToAgent::ExitReason(exit_reason.clone()))),
        );
    }
}

pub struct Incoming((u64, Event));
