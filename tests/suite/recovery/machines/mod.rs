//! Jobs on several machines, each with a folder of its own. They end on the bits of one machine.

mod joining;
mod namespaces;
mod strangers;

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

use rustix::process::kill_process_group;

use self::namespaces::Network;
use super::*;

const PORT: u16 = 21_000;
const SECRET: &str = "a secret for the tests alone";
/// Seven micro-batches a step give each of these, and one more, some work.
const RANKS: [usize; 4] = [1, 2, 2, 1];

struct Job {
    /// The first three start the job, and the last may come later.
    machines: Vec<Project>,
    host: String,
    network: Option<Network>,
    /// For every machine.
    words: String,
}

impl Job {
    /// On a loopback address that no other test has.
    fn new(config: &str) -> Self {
        static JOBS: AtomicU8 = AtomicU8::new(1);
        let [.., high, low] = std::process::id().to_be_bytes();
        let host = format!("127.{}.{low}.{}", high | 1, JOBS.fetch_add(1, Relaxed));
        let mut machines = Vec::from(RANKS.map(|_| Project::new(config)));
        machines.iter_mut().for_each(|it| it.environment.push(("TRAINER_SECRET", SECRET.into())));
        Self { machines, host, network: None, words: String::new() }
    }

    fn on_standins(mut self) -> Self {
        let sockets = self.first().path("");
        let with_gpus = |(project, nth): (Project, u32)| {
            let mut project = project.on_standins();
            project.environment.push(("NCCL_HOSTID", nth.to_string().into()));
            project.environment.push(("STANDIN_SOCKETS", sockets.clone()));
            project
        };
        self.machines = self.machines.into_iter().zip(0..).map(with_gpus).collect();
        // This compiles the kernels, which tight limits leave no time for on a busy machine.
        self.first().train("train.max_steps=1 --ranks 2");
        fs::remove_dir_all(self.first().path("out")).unwrap();
        self
    }

    fn with(self, words: &str) -> Self {
        Self { words: format!("{} {words}", self.words), ..self }
    }

    fn first(&self) -> &Project {
        &self.machines[0]
    }

    fn start(&self, node: usize, more: &str) -> Running<'_> {
        let Self { host, words, .. } = self;
        let place = format!("--nodes 3 --node-rank {node} --coordinator {host}:{PORT}");
        let namespace = self.network.as_ref().map(|network| network.namespace(node));
        let wrapper =
            namespace.as_ref().map_or(Vec::new(), |name| vec!["ip", "netns", "exec", name]);
        self.machines[node]
            .start_under(&wrapper, &format!("{place} --ranks {} {words} {more}", RANKS[node]))
    }

    /// Starts three machines, and waits until all are at work.
    fn begin(&self) -> [Running<'_>; 3] {
        let all = [0, 1, 2].map(|node| self.start(node, ""));
        self.await_ranks(5);
        all
    }

    /// Waits until this many processes have joined since the run began, and steps are taken.
    fn await_ranks(&self, count: usize) {
        self.first().await_events("rank_joined", count);
        self.first().await_more_steps();
    }

    /// Waits for the run's `nth` fault, from 1, which must be the loss of that machine.
    #[track_caller]
    fn await_loss(&self, nth: usize, node: usize, cause: &str) {
        let fault = &self.first().await_events("fault", nth)[nth - 1];
        assert_eq!(fault["kind"], "node_lost", "{fault}");
        assert_has(fault, &[&format!("machine {node} ("), cause]);
    }

    fn await_saying(&self, node: usize, words: &str) {
        wait_for(words, || self.machines[node].read("stderr").contains(words).then_some(()));
    }

    /// Stops an endless job, and compares it with a fault-free run on one machine.
    #[track_caller]
    fn stop_and_compare<const N: usize>(
        &self,
        first: Running,
        others: [Running; N],
        faults: usize,
    ) -> Ended {
        let stopped = self.first().stop_and_compare(first, "");
        others.into_iter().for_each(|agent| _ = agent.end().exited(128 + 15));
        assert_eq!(stopped.events("fault").len(), faults, "{}", stopped.stderr);
        stopped
    }

    /// Runs to the end on three machines, and then on one.
    #[track_caller]
    fn finish_and_compare(&self) {
        let [first, second, third] = [0, 1, 2].map(|node| self.start(node, ""));
        let run = first.end().exited(0);
        for (agent, project) in [second, third].into_iter().zip(&self.machines[1..]) {
            agent.end().exited(0);
            assert!(!project.path("out").exists());
        }
        assert!(run.events("fault").is_empty(), "{}", run.stderr);
        assert_eq!(run.summary["micro_batches"].as_array().unwrap().len(), 5);
        assert_eq!(run.result(), self.first().train(&self.words).result());
    }

    /// A machine dies, the others go on, and then it and a new one join.
    fn lose_a_machine(&self) {
        let [first, second, third] = self.begin();
        strike(&second, Signal::KILL);
        self.await_loss(1, 1, "");
        self.first().await_more_steps();
        let (second, fourth) = (self.start(1, ""), self.start(3, ""));
        self.await_ranks(8);
        let stopped = self.stop_and_compare(first, [second, third, fourth], 1);
        assert_eq!(stopped.events("node_joined").len(), 4);
        assert_eq!(stopped.summary["micro_batches"].as_array().unwrap().len(), 6);
    }

    /// The others wait for it, and it resumes from its checkpoint.
    fn restart_the_coordinator(&self) {
        let words = "checkpoint.every_steps=7";
        let [first, second, third] = [0, 1, 2].map(|node| self.start(node, words));
        self.await_ranks(5);
        self.first().await_events("checkpoint", 1);
        strike(&first, Signal::KILL);
        assert!(first.end().status.is_none());
        [1, 2].into_iter().for_each(|node| self.await_saying(node, "the coordinator at"));
        let first = self.start(0, words);
        self.await_ranks(10);
        let stopped = stop(first);
        [second, third].into_iter().for_each(|agent| _ = agent.end().exited(128 + 15));
        assert!(stopped.resumed_at() > Some(0));
        stopped.assert_every_rank_computed();
        let (resumed, calm) = self.first().finish_beside_calm(&stopped, "");
        resumed.assert_same_weights(&calm);
    }
}

/// Signals a machine's supervisor and all its ranks.
fn strike(machine: &Running, signal: Signal) {
    kill_process_group(machine.supervisor(), signal).unwrap();
}

#[test]
fn three_machines_give_the_bits_of_one() {
    Job::new("tests/configs/restless.toml").finish_and_compare();
    // Scoring passes, revisions and kept files cross the network too.
    Job::new(WORKSHOP).finish_and_compare();
    // A state of several pieces, and a gradient of several buckets.
    Job::new(ENDLESS).with("model.hidden=[600,600] train.max_steps=5").finish_and_compare();
}

#[test]
fn frozen_tensors_reach_the_machines_that_lack_their_file() {
    let job = Job::new(ENDLESS);
    job.first().train("model.hidden=[16,16] train.max_steps=5");
    job.first().shard("float16");
    fs::remove_dir_all(job.first().path("out")).unwrap();
    job.with(&format!("{} model.weights=float16 train.max_steps=15", frozen::HEAD))
        .finish_and_compare();
}

#[test]
fn a_machine_dies_and_returns_and_a_new_one_joins() {
    Job::new(ENDLESS).lose_a_machine();
}

#[test]
fn sharded_machines_give_the_bits_of_one_through_the_loss_of_one() {
    // Chunks that end within a tensor, and a copy that comes from every machine.
    let wide = "model.hidden=[1200,1200] train.max_steps=4 checkpoint.every_steps=2";
    Job::new(ENDLESS).with(&format!("{wide} train.shard=true")).finish_and_compare();
    Job::new(ENDLESS).with("train.shard=true").lose_a_machine();
}

#[test]
#[ignore = "slow tier"]
fn a_machine_that_returns_is_sent_a_large_state_beside_training() {
    let large = "model.hidden=[2400,2400]";
    let job = Job::new(ENDLESS).with(large);
    let [first, second, _third] = job.begin();
    strike(&second, Signal::KILL);
    job.await_loss(1, 1, "");
    let _second = job.start(1, "");
    job.await_ranks(7);
    let stopped = job.first().stop_and_compare(first, large);
    assert!(stopped.events("fault").len() == 1 && stopped.events("rolled_back").is_empty());
}

#[test]
fn a_restarted_coordinator_resumes_with_its_machines() {
    Job::new(ENDLESS).restart_the_coordinator();
}

#[test]
#[ignore = "slow tier"]
fn several_machines_train_and_recover_on_gpus_through_nccl() {
    let job = Job::new(ENDLESS).on_standins().with("train.max_steps=25");
    job.finish_and_compare();
    assert!(job.machines[2].counted("all_gathers") >= 25);
    Job::new(ENDLESS).on_standins().lose_a_machine();
    Job::new(ENDLESS).on_standins().restart_the_coordinator();
}

#[test]
fn a_machine_that_freezes_is_named_once_and_taken_back_when_it_wakes() {
    let job = Job::new(ENDLESS).with("limits.silence=3s");
    let [first, second, third] = job.begin();
    strike(&third, Signal::STOP);
    job.await_loss(1, 2, "has sent nothing for 3s (limits.silence)");
    job.first().await_more_steps();
    strike(&third, Signal::CONT);
    job.await_ranks(7);
    job.stop_and_compare(first, [second, third], 1);
}

#[test]
fn a_rank_is_replaced_wherever_it_was_and_its_state_comes_from_any_machine() {
    let job = Job::new(ENDLESS);
    let [first, second, third] = job.begin();
    // The coordinator's only rank, and then the one that does another machine's TCP all-reduce.
    let far = job.first().logged("rank_started").into_iter().find(|it| it["node"] == 1).unwrap();
    let far = far["rank"].as_u64().unwrap() as usize;
    for (nth, rank) in [0, far].into_iter().enumerate() {
        send(job.first().process(rank), Signal::KILL);
        job.await_ranks(6 + nth);
        assert_fault(
            &job.first().logged("fault")[nth],
            "rank_exit",
            rank,
            &["loader 0: ", "replaced"],
        );
    }
    wait_for("the status to show every rank's threads", || {
        let status = job.first().ask("status out --json").exited(0).json();
        let ranks = status["job"]["ranks"].as_array()?.iter();
        (ranks.filter(|it| it["threads"][0]["thread"] == "step").count() == 5).then_some(())
    });
    let stopped = job.stop_and_compare(first, [second, third], 2);
    assert!(stopped.events("rolled_back").is_empty());
}

#[test]
#[ignore = "slow tier"]
fn below_min_nodes_no_step_is_taken_and_the_wait_times_out() {
    let job = Job::new(ENDLESS).with("--min-nodes 3");
    let [first, second, third] =
        [(0, "limits.startup=15s"), (1, ""), (2, "")].map(|(node, more)| job.start(node, more));
    job.await_ranks(5);
    // A machine that is signalled alone leaves, and stops nobody else.
    stop(third);
    job.await_loss(1, 2, "it was told to stop");
    let third = job.start(2, "");
    job.await_ranks(7);
    strike(&third, Signal::KILL);

    let failed =
        first.end().exited(3).saying(&["fewer machines than --min-nodes", "Missing: machine 2"]);
    second.end().exited(3).saying(&["the run has failed on the coordinator", "--min-nodes"]);
    // Only steps that were under way may commit after the loss.
    let since_loss = failed
        .events
        .iter()
        .rev()
        .take_while(|it| it["kind"] != "node_lost" || it["ends_run"] == true);
    assert!(since_loss.filter(|it| it["event"] == "step").count() <= 8);
    let (resumed, calm) = job.first().finish_beside_calm(&failed, "");
    resumed.assert_same_bits(&calm);
}

#[test]
fn machines_that_lose_their_coordinator_for_good_end_with_the_cause() {
    let job = Job::new(ENDLESS);
    let first = job.start(0, "");
    job.first().await_events("rank_started", 1);
    let agents = [1, 2].map(|node| job.start(node, "limits.startup=3s"));
    job.await_ranks(5);
    strike(&first, Signal::KILL);
    for agent in agents {
        agent.end().exited(3).saying(&[
            &job.host,
            "was lost (",
            "has not come back within 3s (limits.startup)",
        ]);
    }
}

#[test]
fn a_signal_to_every_machine_is_one_stop() {
    let job = Job::new(ENDLESS);
    let [first, second, third] = job.begin();
    [&second, &third].into_iter().for_each(|agent| strike(agent, Signal::TERM));
    job.stop_and_compare(first, [second, third], 0);
}

#[test]
#[ignore = "slow tier"]
fn slow_work_on_another_machine_is_no_fault() {
    // The others wait for it at the all-reduce, for longer than they would for one that did
    // nothing.
    let job = Job::new("tests/configs/unruly.toml").with(
        "limits.stall=2s limits.silence=3s train.max_steps=2 data.train.path=cure data.train.does=stall \
         data.train.at=27 data.train.until=done",
    );
    job.machines.iter().for_each(|machine| machine.write("cure/other", ""));
    let all = [0, 1, 2].map(|node| job.start(node, ""));
    wait_for("the stall", || job.first().read("stdout").contains("stalling until").then_some(()));
    std::thread::sleep(std::time::Duration::from_secs(9));
    job.machines.iter().for_each(|machine| machine.write("cure/done", ""));
    let [run, ..] = all.map(|machine| machine.end().exited(0));
    assert!(run.events("fault").is_empty() && run.steps() == 2, "{}", run.stderr);
}
